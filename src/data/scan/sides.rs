//! Decides which groups of images are for validation.
//!
//! A group's side follows from its own number, so no other group changes it. Only a class that would be missing from
//! one side makes a group cross over.

use std::collections::BTreeMap;

/// Images that stay together.
#[derive(Clone, Debug)]
pub struct Group {
    /// Uniform in 0 to 1.
    pub draw: f64,
    pub images: usize,
    /// Without repeats.
    pub classes: Vec<u32>,
    /// Whether an earlier run validated on it, if one had it.
    pub earlier: Option<bool>,
}

/// Whether each group is for validation.
pub fn assign(groups: &[Group], share: f64) -> Vec<bool> {
    let wanted = share * groups.iter().map(|group| group.images).sum::<usize>() as f64;
    // One scene must not fill the validation split.
    let fits = |group: &Group| group.images as f64 <= wanted.max(4.0);
    let mut in_val: Vec<_> =
        groups.iter().map(|group| group.earlier.unwrap_or(group.draw < share && fits(group))).collect();
    // For each class, its groups, and how many of them are in train and in val.
    let mut classes = BTreeMap::<u32, (Vec<usize>, [usize; 2])>::new();
    for (index, group) in groups.iter().enumerate() {
        for class in &group.classes {
            let (own, counts) = classes.entry(*class).or_default();
            own.push(index);
            counts[usize::from(in_val[index])] += 1;
        }
    }
    let mut rarest: Vec<_> = classes.keys().copied().collect();
    rarest.sort_by_key(|class| classes[class].0.len());
    for to_val in [false, true] {
        let (from, to) = (usize::from(!to_val), usize::from(to_val));
        for class in &rarest {
            let (own, counts) = &classes[class];
            if counts[to] > 0 {
                continue;
            }
            let strips = |index: usize| groups[index].classes.iter().any(|other| classes[other].1[from] == 1);
            // A class must be learned, even at the price of another's last validation image.
            let free =
                own.iter().copied().filter(|&index| groups[index].earlier.is_none() && !(to_val && strips(index)));
            let cost =
                |&index: &usize| (strips(index), to_val && !fits(&groups[index]), (groups[index].draw - share).abs());
            let Some(index) = free.min_by(|a, b| cost(a).partial_cmp(&cost(b)).expect("draws are finite")) else {
                continue;
            };
            in_val[index] = to_val;
            for other in &groups[index].classes {
                let counts = &mut classes.entry(*other).or_default().1;
                (counts[from], counts[to]) = (counts[from] - 1, counts[to] + 1);
            }
        }
    }
    in_val
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn groups(seed: u64, classes: impl Iterator<Item = Vec<u32>>) -> Vec<Group> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        classes.map(|classes| Group { draw: rng.random(), images: 1, classes, earlier: None }).collect()
    }

    #[test]
    fn a_class_of_two_images_is_on_both_sides_and_one_of_one_is_learned() {
        for seed in 0..200 {
            let rare = [vec![0, 1], vec![1], vec![2], vec![2, 3]];
            let in_val = assign(&groups(seed, rare.into_iter().chain(vec![vec![0]; 20])), 0.2);
            assert!(in_val[0] != in_val[1] && in_val[2] && !in_val[3], "seed {seed}: {in_val:?}");
        }
    }

    #[test]
    fn the_share_is_met_and_more_images_move_none() {
        let all = groups(0, (0..2000).map(|index| vec![index % 3]));
        let (few, many) = (assign(&all[..300], 0.2), assign(&all, 0.2));
        assert_eq!(few, many[..300]);
        assert!((360..440).contains(&many.iter().filter(|in_val| **in_val).count()));
    }

    #[test]
    fn a_side_from_an_earlier_run_is_kept() {
        let mut all = groups(0, vec![vec![0]; 30].into_iter());
        all[..29].iter_mut().for_each(|group| group.earlier = Some(false));
        assert_eq!(assign(&all, 0.2), [vec![false; 29], vec![true]].concat());
    }
}
