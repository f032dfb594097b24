//! The network in float16. The input, the decoding and the output stay float32: the code around a file then needs no
//! change, and float16 would round a box to half a pixel at 640.

use std::collections::HashSet;

use half::f16;

use super::protobuf::{Attribute, FLOAT, FLOAT16};
use super::{INPUT, Writer};
use crate::error::{Error, Result};

/// Lowers all that `writer` holds so far, and returns its `outputs` as float32 again.
pub fn lower(writer: &mut Writer, outputs: &[String]) -> Result<Vec<String>> {
    let graph = &mut writer.out;
    // Its scales are float32 whatever it resizes.
    let resizes = graph.node.iter().filter(|node| node.op_type == "Resize");
    let scales: HashSet<&String> = resizes.flat_map(|node| &node.input[1..]).collect();
    for tensor in graph.initializer.iter_mut().filter(|it| it.data_type == FLOAT && !scales.contains(&it.name)) {
        let values = || tensor.raw_data.as_chunks().0.iter().map(|&bytes| f16::from_f32(f32::from_le_bytes(bytes)));
        if !values().all(f16::is_finite) {
            return Err(Error::input(format!("{} is too large for float16; export without --half", tensor.name)));
        }
        (tensor.raw_data, tensor.data_type) = (values().flat_map(f16::to_le_bytes).collect(), FLOAT16);
    }

    writer.scope.clear();
    let mut cast = |x: &str, to: i32| writer.op_with("Cast", &[x], &[Attribute::int("to", to.into())]);
    let (raised, lowered) = (outputs.iter().map(|output| cast(output, FLOAT)).collect(), cast(INPUT, FLOAT16));
    writer.out.node.rotate_right(1);
    let readers = writer.out.node[1..].iter_mut().flat_map(|node| &mut node.input);
    readers.filter(|input| *input == INPUT).for_each(|input| input.clone_from(&lowered));
    Ok(raised)
}
