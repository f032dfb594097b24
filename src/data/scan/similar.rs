//! Finds boxes and class names that are nearly the same.

use std::collections::{BTreeMap, HashMap};

use crate::files::text::folded;
use crate::geometry::{Normalised, Rect};

const SAME_BOX_IOU: f32 = 0.9;
/// Names of up to this many letters are compared letter by letter.
const MAX_LETTERS: usize = 40;

/// Pairs of nearly equal boxes, the earlier first, each with its IoU. Each box starts one pair at most.
pub fn boxes(corners: &[[f32; 4]]) -> Vec<(usize, usize, f32)> {
    let rects = corners.iter().map(|&[x1, y1, x2, y2]| Rect::<Normalised>::new(x1, y1, x2, y2));
    let mut sorted: Vec<_> = rects.enumerate().collect();
    sorted.sort_by(|a, b| a.1.x1.total_cmp(&b.1.x1));
    let twin = |(at, &(one, rect)): (usize, &(usize, Rect<Normalised>))| {
        let reach = rect.x1 + rect.width() * (1.0 - SAME_BOX_IOU);
        sorted[at + 1..].iter().take_while(|(_, other)| other.x1 <= reach).find_map(|&(two, other)| {
            let shared = rect.intersection(other);
            let iou = shared / (rect.area() + other.area() - shared);
            (iou >= SAME_BOX_IOU).then_some((one.min(two), one.max(two), iou))
        })
    };
    let mut pairs: Vec<_> = sorted.iter().enumerate().filter_map(twin).collect();
    pairs.sort_by_key(|&(first, second, _)| (second, first));
    pairs
}

/// Groups of classes whose names differ only in case, separators, a plural's `s` or a slip of one letter.
pub fn names(names: &[String]) -> Vec<Vec<usize>> {
    let (mut first_with, mut groups) = (HashMap::new(), BTreeMap::<usize, Vec<usize>>::new());
    let mut group_of = Vec::<usize>::new();
    for (class, name) in names.iter().enumerate() {
        let keys = spellings(name);
        let group = keys.iter().filter_map(|key| first_with.get(key)).map(|earlier: &usize| group_of[*earlier]).min();
        let group = group.unwrap_or(class);
        group_of.push(group);
        // Equal names have a warning of their own.
        if group == class || names[group] != *name {
            groups.entry(group).or_default().push(class);
        }
        for key in keys {
            first_with.entry(key).or_insert(class);
        }
    }
    groups.into_values().filter(|group| group.len() > 1).collect()
}

/// What a name shares with its near twins. In a short name, a digit or an end, one letter may well be meant.
fn spellings(name: &str) -> Vec<String> {
    let letters: Vec<_> =
        folded(name).chars().filter(|c| !c.is_whitespace() && !matches!(c, '_' | '-' | '.' | ',')).collect();
    let count = letters.len();
    if count < 3 || !letters.iter().any(|c| c.is_alphabetic()) {
        return Vec::new();
    }
    let without = |gap: usize| letters[..gap].iter().chain(&letters[gap + 1..]).collect::<String>();
    let mut keys = vec![letters.iter().collect()];
    keys.extend((count > 3 && letters[count - 1] == 's').then(|| without(count - 1)));
    if (6..=MAX_LETTERS).contains(&count) {
        let gaps = (1..count - 1).filter(|&gap| letters[gap].is_ascii_alphabetic() && letters[gap + 1].is_alphabetic());
        keys.extend(gaps.map(without));
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(list: &str) -> Vec<Vec<usize>> {
        names(&list.split(',').map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn slips_in_a_name_are_grouped_and_real_differences_are_not() {
        assert_eq!(
            groups("Raccoon,cat,raccoon,racoon,cats,hard hat,Hard_Hat"),
            [vec![0, 2, 3], vec![1, 4], vec![5, 6]]
        );
        assert_eq!(groups("bicycle,bicylce,helmet,helmat"), [[0, 1], [2, 3]]);
        let distinct =
            "a,A,cat,car,cart,horse,house,class_10,class_11,class_1,defect_a,defect_b,helmet,no helmet,male,female";
        assert_eq!(groups(distinct), Vec::<Vec<usize>>::new());
    }

    #[test]
    fn only_boxes_that_nearly_coincide_are_paired() {
        let found = boxes(&[[0.51, 0.5, 0.9, 0.9], [0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.9, 0.9], [0.1, 0.1, 0.3, 0.35]]);
        assert!(matches!(found[..], [(0, 2, iou)] if (iou - 0.975).abs() < 1e-5), "{found:?}");
    }
}
