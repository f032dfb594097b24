//! What a tile must compute rightly before a measurement may choose it.

use super::typical::{compile, launch};
use crate::error::{Error, Result};
use crate::gpu::kernel::view::Grid;
use crate::gpu::ops::conv::check::ConvCase;
use crate::gpu::ops::conv::weight_gradient::scratch_floats;
use crate::gpu::runtime::Queue;
use crate::gpu::tiling::{Filter, Pass, Product, Tile};

/// Of the matrices that probe for overflow.
const SIDE: usize = 32;

pub fn check(queue: &Queue, product: Product, tile: Tile) -> Result<()> {
    let difference =
        ConvCase::new(product.filter, Grid { batch: 1, height: 9, width: 15 }).difference(queue, product.pass, tile)?;
    if difference.passed() {
        return check_overflow(queue, product.pass, tile);
    }
    Err(Error::failed(format!("a convolution differs from the CPU's by {:.1e}, with tile {tile}", difference.error)))
}

/// A sum in f16 that stopped at its largest number, and did not become infinite, would be wrong without a sign.
pub fn check_overflow(queue: &Queue, pass: Pass, tile: Tile) -> Result<()> {
    let sum = if tile.packed { overflowing_sum(queue, pass, tile)? } else { 0.0 };
    match sum.is_finite() && sum != 0.0 {
        true => Err(Error::failed(format!("an overflow in f16 stays finite, with tile {tile}"))),
        false => Ok(()),
    }
}

fn overflow_probe(pass: Pass) -> Product {
    let filter = Filter { inputs: SIDE, outputs: SIDE, kernel: 1, stride: 1, pad: 0 };
    Product { pass, filter, grid: Grid { batch: 1, height: 1, width: SIDE } }
}

/// Compiles side by side all that checking these products runs.
pub fn compile_checks(queue: &Queue, products: &[(Product, Tile)]) -> Result<()> {
    let probes = products.iter().filter(|(_, tile)| tile.packed).map(|&(it, tile)| (overflow_probe(it.pass), tile));
    compile(queue, &Vec::from_iter(products.iter().copied().chain(probes)))
}

/// A sum that is zero, but whose first half is too large for f16.
fn overflowing_sum(queue: &Queue, pass: Pass, tile: Tile) -> Result<f32> {
    let product = overflow_probe(pass);
    let signed =
        |sign: fn(usize) -> bool| Vec::from_iter((0..SIDE * SIDE).map(|at| if sign(at) { 200.0 } else { -200.0 }));
    let (same, halves) = (signed(|_| true), signed(|at| at < SIDE * SIDE / 2));
    let (x, y) = (queue.upload_activations(&same)?, queue.upload_activations(&halves)?);
    let found = if pass == Pass::WeightGradient {
        let (total, scratch) =
            (queue.upload(&[0.0f32; SIDE * SIDE])?, queue.allocate(4 * scratch_floats(product, tile))?);
        queue.launch(|gpu| launch(gpu, product, tile, [&x, &y, &total, &scratch]))?;
        queue.read::<f32>(&total, 1)?
    } else {
        let result = queue.allocate(2 * SIDE * SIDE)?;
        queue.launch(|gpu| launch(gpu, product, tile, [&x, &result, &y, &y]))?;
        queue.read_activations(&result, 1)?
    };
    Ok(found[0])
}

#[cfg(test)]
mod tests {
    use super::super::typical::{LAYERS, product, tiles};
    use super::*;
    use crate::gpu::runtime::Format;
    use crate::gpu::test_gpu;

    #[test]
    #[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
    fn the_probe_for_overflow_is_zero_in_f32_and_overflows_in_packed_f16() {
        let gpu = test_gpu();
        let queue = Queue::new(&gpu, if gpu.profile.f16 { Format::Half } else { Format::Single }, usize::MAX);
        for pass in [Pass::Forward, Pass::WeightGradient] {
            for tile in tiles(&queue, product(pass, LAYERS[0], 1)) {
                let sum = overflowing_sum(&queue, pass, tile).unwrap();
                assert!(if tile.packed { !sum.is_finite() } else { sum == 0.0 }, "{pass:?} {tile}: {sum}");
            }
        }
    }
}
