//! Which of a dataset's classes each of a model's is.

use std::collections::HashMap;

/// For each of the `model`'s classes, the one of its name in the `dataset`, or else the only one that differs from it
/// in case or outer spaces alone.
pub fn match_by_name(model: &[String], dataset: &[String]) -> Vec<Option<u32>> {
    let loose = |name: &String| name.trim().to_lowercase();
    let (mut exact, mut near) = (HashMap::new(), HashMap::new());
    for (class, name) in (0..).zip(dataset) {
        exact.entry(name).or_insert(class);
        near.entry(loose(name)).and_modify(|only| *only = None).or_insert(Some(class));
    }
    model.iter().map(|name| exact.get(name).copied().or_else(|| *near.get(&loose(name))?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_name_wins_and_a_near_one_counts_only_if_it_is_alone() {
        let (model, dataset) = (["cat", "Dog ", "CAT", "eel"], ["Cat", "dog", "cat"]);
        let matched = match_by_name(&model.map(String::from), &dataset.map(String::from));
        assert_eq!(matched, [Some(2), Some(1), None, None]);
    }
}
