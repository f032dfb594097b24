//! What is measured when a device is first used: how fast each path runs typical layers, with which tiles, and what
//! computing an activation costs beside storing it.

use std::time::{Duration, Instant};

use super::typical::{LAYERS, compile, operands, product, rows_to_time, tiles, time, warm_up};
use super::vet::{check, compile_checks};
use crate::error::Result;
use crate::gpu::compile::layout::COEFFICIENTS;
use crate::gpu::kernel::check::noise;
use crate::gpu::kernel::view::{At, View};
use crate::gpu::ops::conv::input::Source;
use crate::gpu::ops::conv::launch::{Output, convolve};
use crate::gpu::ops::norm::kernels::{Applied, Value, activate};
use crate::gpu::runtime::{Launcher, Queue};
use crate::gpu::tiling::{Class, Filter, Pass, Product, Shape, Tile};
use crate::gpu::{Kernels, Selection};
use crate::net::activation::Activation;

/// Another tile must take no more than this share of the profile's time, so that noise does not decide.
const CLEAR_WIN: f64 = 0.9;
/// Those of a 3x3 convolution and its weight gradient. More would save few bytes.
const MOST_REPEATS: usize = 18;

/// The FLOP/s of a training step's three products on two typical layers. Fails if one of them is wrong.
pub fn speed(kernels: &Kernels) -> Result<f64> {
    let queue = &kernels.queue;
    let products = |rows| {
        let all = LAYERS[..2]
            .iter()
            .flat_map(|&layer| [Pass::Forward, Pass::WeightGradient].map(|it| product(it, layer, rows)));
        Vec::from_iter(all.map(|product| (product, tiles(queue, product)[0])))
    };
    compile_checks(queue, &products(1))?;
    products(1).into_iter().try_for_each(|(product, tile)| check(queue, product, tile))?;
    let (mut flops, mut seconds) = (0.0, 0.0);
    let (rows, queue) = &rows_to_time(queue)?;
    warm_up(queue, *rows)?;
    for (product, tile) in products(*rows) {
        // The data gradient runs the forward pass's kernel.
        let times = if product.pass == Pass::Forward { 2.0 } else { 1.0 };
        flops += times * product.flops() as f64;
        seconds += times * time(queue, product, &[tile])?[0];
    }
    Ok(flops / seconds)
}

/// The fastest tiles that can be found within `budget`, and the repeats that pay with them.
pub fn fastest_selection(kernels: &Kernels, budget: Duration) -> Result<Selection> {
    let deadline = Instant::now() + budget;
    let (rows, queue) = &rows_to_time(&kernels.queue)?;
    let measured = fastest_tiles(queue, *rows, deadline)?;
    let narrow = product(Pass::Forward, LAYERS[3], *rows);
    let tile =
        kernels.tiles.clone().with(&measured, &[]).of(Shape { pass: narrow.pass, filter: narrow.filter, stride: 1 });
    let repeats = Some(repeats_that_pay(queue, *rows, narrow, tile)?);
    Ok(Selection { measured, repeats, ..Selection::by_rule(kernels.path()) })
}

/// How often the convolution could compute each value of its input, in the time of a pass that stores them.
fn repeats_that_pay(queue: &Queue, rows: usize, product: Product, tile: Tile) -> Result<usize> {
    let Product { filter: filter @ Filter { inputs: channels, .. }, grid, .. } = product;
    let ([z, y, weights], table) = (operands(queue, product)?, queue.upload(&noise(1, COEFFICIENTS * channels))?);
    let [(z, weights), (y, coefficients)] = [(&z, &weights), (&y, &table)]
        .map(|(matrix, buffer)| (View::dense(matrix, channels), At { buffer, offset: 0 }));
    let applied = Applied { z, coefficients, activation: Activation::Silu };
    let work = |gpu: &Launcher, input| match input {
        Some(first) => convolve(gpu, product, tile, Source { first, second: None }, weights, y, Output::Store),
        None => activate(gpu, grid.pixels(), applied, None, y),
    };
    let inputs = [Some(Value::Stored(z)), Some(Value::Deferred(applied)), None];
    queue.compile(|gpu| inputs.into_iter().for_each(|input| work(gpu, input)))?;
    warm_up(queue, rows)?;
    let [stored, deferred, pass] = inputs.map(|input| queue.time(3, |gpu| work(gpu, input)).map(|it| it.fastest));
    Ok(break_even(pass?, (deferred? - stored?) / filter.kernel.pow(2) as f64))
}

/// Takes the seconds of a pass, and those that one repeat adds to a convolution. Noise can make the latter negative.
fn break_even(pass: f64, repeat: f64) -> usize {
    ((pass / repeat.max(f64::MIN_POSITIVE)) as usize).min(MOST_REPEATS)
}

/// The classes of layers on which another tile clearly beats the profile's and is right. Those whose turn comes after
/// the `deadline` keep the profile's.
fn fastest_tiles(queue: &Queue, rows: usize, deadline: Instant) -> Result<Vec<(Class, Tile)>> {
    let mut classes = std::collections::BTreeSet::new();
    let all = LAYERS.iter().flat_map(|&layer| [Pass::Forward, Pass::WeightGradient].map(|it| product(it, layer, rows)));
    let products: Vec<_> = all.filter(|it| classes.insert(Class::of(it.pass, it.filter))).collect();
    let mut winners = Vec::new();
    // As many at a time as keep the compilers busy.
    let at_once = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
    for products in products.chunks(at_once).take_while(|_| Instant::now() < deadline) {
        let variants = products.iter().flat_map(|&it| tiles(queue, it).into_iter().map(move |tile| (it, tile)));
        compile(queue, &Vec::from_iter(variants))?;
        warm_up(queue, rows)?;
        for &product in products {
            let tiles = tiles(queue, product);
            let seconds = time(queue, product, &tiles)?;
            let best = (0..tiles.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b])).unwrap_or(0);
            winners.extend((seconds[best] < CLEAR_WIN * seconds[0]).then_some((product, tiles[best])));
        }
    }
    compile_checks(queue, &winners)?;
    winners.retain(|&(product, tile)| check(queue, product, tile).is_ok());
    Ok(winners.into_iter().map(|(product, tile)| (Class::of(product.pass, product.filter), tile)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(not(has_adapter), ignore = "needs a GPU or a software adapter")]
    fn without_time_for_tiles_the_profiles_stay_and_the_repeats_are_still_measured() {
        let (gpu, path) = (crate::gpu::test_gpu(), crate::gpu::Path { mixed: false, matrix: false });
        let selection = fastest_selection(&Kernels::by_rule(&gpu, path).unwrap(), Duration::ZERO).unwrap();
        assert_eq!(selection.measured, []);
        assert_eq!(Some(Kernels::new(&gpu, &selection, None).unwrap().repeats()), selection.repeats);
    }

    #[test]
    fn repeats_pay_until_they_cost_as_much_as_a_pass() {
        assert_eq!([11.0, 3.0, 0.1, 0.0, -1.0].map(|repeat| break_even(10.0, repeat)), [0, 3, 18, 18, 18]);
    }
}
