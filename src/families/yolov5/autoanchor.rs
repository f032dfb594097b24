//! Autoanchor: checks that the anchors fit the labels, and finds better ones if they do not.

use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::data::{Sample, Split, Stream, random};

/// Width and height in pixels.
type Extent = [f32; 2];

const GOOD_RECALL: f64 = 0.98;
const STARTS: usize = 30;
const MUTATIONS: usize = 1000;
const SMALLEST_SIDE: f32 = 2.0;
/// The search sees at most this many labels. More would only make it slower.
const MAX_SEARCHED: usize = 30_000;

/// The sizes of each image's labels, in pixels, when its longer side is `imgsz`.
pub fn label_extents(split: &Split, imgsz: usize) -> Vec<Vec<Extent>> {
    let of_image = |sample: &Sample| {
        let (width, height) = (sample.size.width as f32, sample.size.height as f32);
        let gain = imgsz as f32 / width.max(height);
        sample.labels.iter().map(|it| [it.rect.width() * width * gain, it.rect.height() * height * gain]).collect()
    };
    split.samples.iter().map(of_image).collect()
}

/// New anchors, smallest first, if `anchors` fit the labels poorly and these fit better. Both are in pixels.
pub fn autoanchor(images: &[Vec<Extent>], anchors: &[Extent], anchor_t: f32, seed: u64) -> Option<Vec<Extent>> {
    let rng = &mut random(seed, Stream::Anchors, 0, 0);
    let (mut extents, mut jittered) = (Vec::new(), Vec::new());
    for labels in images {
        let jitter = rng.random_range(0.9..1.1f32);
        for &extent in labels {
            jittered.push(extent.map(|side| side * jitter));
            extents.extend((extent[0].max(extent[1]) >= SMALLEST_SIDE).then_some(extent));
        }
    }
    let recall = |anchors: &[Extent]| {
        jittered.iter().filter(|&&extent| fit(extent, anchors) > 1.0 / anchor_t).count() as f64
            / jittered.len().max(1) as f64
    };
    let before = recall(anchors);
    if before > GOOD_RECALL {
        tracing::info!("Anchors: they fit the labels, with a best possible recall of {before:.3}");
        return None;
    }
    extents.shuffle(rng);
    extents.truncate(MAX_SEARCHED);
    let found = (!extents.is_empty()).then(|| evolve(k_means(&extents, anchors.len(), seed), &extents, anchor_t, rng));
    let Some(mut found) = found.filter(|found| recall(found) > before) else {
        tracing::warn!(
            "the anchors' best possible recall is only {before:.3}, and none better were found; a larger --imgsz helps tiny boxes"
        );
        return None;
    };
    found.sort_by(|a, b| (a[0] * a[1]).total_cmp(&(b[0] * b[1])));
    let listed: Vec<_> = found.iter().map(|[width, height]| format!("{width:.0},{height:.0}")).collect();
    tracing::info!(
        "Anchors: new ones raise the best possible recall from {before:.3} to {:.3}: {}",
        recall(&found),
        listed.join(" ")
    );
    Some(found)
}

/// 1 for a label that equals an anchor, and 1/n if its best anchor is n times too large or small on a side.
fn fit([width, height]: Extent, anchors: &[Extent]) -> f32 {
    let ratio = |a: f32, b: f32| a.min(b) / a.max(b);
    anchors.iter().map(|anchor| ratio(width, anchor[0]).min(ratio(height, anchor[1]))).fold(0.0, f32::max)
}

/// The best of several runs of Lloyd's algorithm, on sides divided by their standard deviation.
fn k_means(extents: &[Extent], count: usize, seed: u64) -> Vec<Extent> {
    let mean = |value: &dyn Fn(&Extent) -> f64| extents.iter().map(value).sum::<f64>() / extents.len() as f64;
    let deviation = [0, 1].map(|axis| {
        let centre = mean(&|extent| extent[axis].into());
        (mean(&|extent| (f64::from(extent[axis]) - centre).powi(2)).sqrt() as f32).max(1e-3)
    });
    let points: Vec<_> = extents.iter().map(|extent| [extent[0] / deviation[0], extent[1] / deviation[1]]).collect();
    let run = |start: usize| {
        let rng = &mut random(seed, Stream::Anchors, 1, start);
        let chosen: Vec<_> = points.sample(rng, count).copied().collect();
        // With fewer labels than anchors some repeat, and the mutations part them.
        settle(chosen.into_iter().cycle().take(count).collect(), &points)
    };
    let runs: Vec<_> = (0..STARTS).into_par_iter().map(run).collect();
    let (_, centres) = runs.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    centres.iter().map(|centre| [0, 1].map(|axis| (centre[axis] * deviation[axis]).max(SMALLEST_SIDE))).collect()
}

/// Moves the centres until the mean distance to the nearest stops falling, and returns it with them.
fn settle(mut centres: Vec<Extent>, points: &[Extent]) -> (f64, Vec<Extent>) {
    let mut previous = f64::INFINITY;
    loop {
        let (mut sums, mut distance) = (vec![[0.0f64; 3]; centres.len()], 0.0);
        for &[x, y] in points {
            let squares = centres.iter().map(|centre| (centre[0] - x).powi(2) + (centre[1] - y).powi(2));
            let (square, nearest) =
                squares.zip(0..).fold((f32::INFINITY, 0), |best, next| if next.0 < best.0 { next } else { best });
            distance += f64::from(square.sqrt()) / points.len() as f64;
            sums[nearest] = [sums[nearest][0] + f64::from(x), sums[nearest][1] + f64::from(y), sums[nearest][2] + 1.0];
        }
        if previous - distance <= 1e-5 {
            return (distance, centres);
        }
        previous = distance;
        for (centre, [x, y, members]) in centres.iter_mut().zip(sums).filter(|(_, sum)| sum[2] > 0.0) {
            *centre = [(x / members) as f32, (y / members) as f32];
        }
    }
}

/// Keeps each random change that raises the mean fit, in which a label that no anchor matches counts 0.
fn evolve(mut anchors: Vec<Extent>, extents: &[Extent], anchor_t: f32, rng: &mut impl RngExt) -> Vec<Extent> {
    let fitness = |anchors: &[Extent]| -> f64 {
        extents.iter().map(|&extent| fit(extent, anchors)).filter(|fit| *fit > 1.0 / anchor_t).map(f64::from).sum()
    };
    let mut best = fitness(&anchors);
    for _ in 0..MUTATIONS {
        let (mut mutant, strength) = (anchors.clone(), 0.1 * rng.random::<f32>());
        for side in mutant.as_flattened_mut() {
            if rng.random_bool(0.9) {
                *side = (*side * (1.0 + strength * rng.sample::<f32, _>(StandardNormal)).clamp(0.3, 3.0))
                    .max(SMALLEST_SIDE);
            }
        }
        let score = fitness(&mutant);
        if score > best {
            (best, anchors) = (score, mutant);
        }
    }
    anchors
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANCHORS: [Extent; 3] = [[10.0, 13.0], [62.0, 45.0], [156.0, 198.0]];

    /// An image for each label.
    fn split(extents: &[Extent]) -> Vec<Vec<Extent>> {
        extents.iter().map(|&extent| vec![extent]).collect()
    }

    #[test]
    fn anchors_that_fit_are_kept() {
        assert_eq!(autoanchor(&split(&[[20.0, 20.0], [200.0, 100.0]]), &ANCHORS, 4.0, 0), None);
    }

    #[test]
    fn new_anchors_find_the_clusters_of_the_labels_in_order_of_area() {
        let clusters = [[4.0, 100.0], [300.0, 5.0], [600.0, 20.0]];
        assert!(clusters.iter().all(|&extent| fit(extent, &ANCHORS) < 0.25));
        let found = autoanchor(&split(&clusters.repeat(5)), &ANCHORS, 4.0, 0).unwrap();
        assert!(found.iter().zip(clusters).all(|(&anchor, cluster)| fit(cluster, &[anchor]) > 0.99), "{found:?}");
    }

    #[test]
    fn one_label_is_enough_and_labels_too_small_for_any_anchor_change_nothing() {
        assert_eq!(autoanchor(&split(&[[300.0, 5.0]]), &ANCHORS, 4.0, 0).unwrap().len(), 3);
        assert_eq!(autoanchor(&split(&[[0.3, 0.3]]), &ANCHORS, 4.0, 0), None);
    }
}
