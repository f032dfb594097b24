//! The best few of many candidates, for losses that rank predictions.
//!
//! Several threads each keep a [`Ranking`] of some candidates and store it, and one thread of a later launch merges
//! those. That needs no atomics and no barrier, and the result does not depend on how candidates were shared out.

use cubecl::prelude::*;

/// The id of an empty place.
pub const NOBODY: u32 = u32::MAX;
const LOWEST: f32 = -3e38;

/// Highest score first, and of equal scores the lowest id. Stored, it is `places` pairs of score and id.
#[derive(CubeType)]
pub struct Ranking {
    pub scores: Array<f32>,
    pub ids: Array<u32>,
}

#[cube]
pub fn empty(#[comptime] places: usize) -> Ranking {
    let mut ranking = Ranking { scores: Array::new(places), ids: Array::new(places) };
    #[unroll]
    for place in 0..places {
        ranking.scores[place] = LOWEST;
        ranking.ids[place] = NOBODY;
    }
    ranking
}

#[cube]
fn beats(score: f32, id: u32, other_score: f32, other_id: u32) -> bool {
    score > other_score || (score == other_score && id < other_id)
}

/// Returns whether the candidate got a place.
#[cube]
pub fn offer(ranking: &mut Ranking, score: f32, id: u32, #[comptime] places: usize) -> bool {
    let is_placed = beats(score, id, ranking.scores[comptime!(places - 1)], ranking.ids[comptime!(places - 1)]);
    if is_placed {
        let mut moving_score = score;
        let mut moving_id = id;
        #[unroll]
        for place in 0..places {
            let old_score = ranking.scores[place];
            let old_id = ranking.ids[place];
            let swap = beats(moving_score, moving_id, old_score, old_id);
            ranking.scores[place] = select(swap, moving_score, old_score);
            ranking.ids[place] = select(swap, moving_id, old_id);
            moving_score = select(swap, old_score, moving_score);
            moving_id = select(swap, old_id, moving_id);
        }
    }
    is_placed
}

#[cube]
pub fn store(ranking: &Ranking, words: &mut [u32], start: usize, #[comptime] places: usize) {
    #[unroll]
    for place in 0..places {
        words[start + 2 * place] = u32::reinterpret(ranking.scores[place]);
        words[start + 2 * place + 1] = ranking.ids[place];
    }
}

/// Offers the candidates of a stored ranking.
#[cube]
pub fn merge(ranking: &mut Ranking, words: &[u32], start: usize, #[comptime] places: usize) {
    let mut place = start;
    let mut end = start + comptime!(2 * places);
    while place < end {
        let is_placed = offer(ranking, f32::reinterpret(words[place]), words[place + 1], places);
        end = select(is_placed, end, 0);
        place += 2;
    }
}

/// Whether `id` is among the `places` ids from `start` on.
#[cube]
pub fn holds(ids: &[u32], start: usize, id: u32, #[comptime] places: usize) -> bool {
    let mut count = 0u32;
    #[unroll]
    for place in 0..places {
        count += u32::cast_from(ids[start + place] == id);
    }
    count > 0
}
