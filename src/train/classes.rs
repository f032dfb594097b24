//! Starting each class from what the pretrained model knows of the class of that name.

use super::run::Network;
use crate::checkpoint::Checkpoint;
use crate::families::Recipe;
use crate::net::weights::Weights;

/// A message names at most so many classes.
const LISTED: usize = 12;

/// Carries the head's rows over by name if `asked` or the recipe says so, and else suggests it where it would help.
/// `weights` holds what was transferred by shape, and `fresh` what the model was before that. Returns whether
/// any class was kept.
pub fn keep_by_name(
    network: &Network,
    source: &Checkpoint,
    fresh: &Weights,
    weights: &mut Weights,
    asked: Option<bool>,
    recipe: &Recipe,
) -> bool {
    let names = &network.names;
    if asked == Some(false) || *names == source.names {
        return false;
    }
    let mut carried = weights.clone();
    let kept = match are_numbers(names) || are_numbers(&source.names) {
        true => Vec::new(),
        false => network.carry_classes((&source.weights, &source.names), fresh, &mut carried, names),
    };
    let (count, total, list) = (kept.len(), names.len(), list(kept.iter().map(|&class| &*names[class])));
    if kept.is_empty() {
        if asked.is_some() {
            tracing::warn!("--keep-classes keeps none, since --weights has no class of one of the dataset's names");
        }
    } else if asked.unwrap_or(recipe.keep_classes) {
        *weights = carried;
        tracing::info!("Kept {count} of {total} {} by name: {list}", if total == 1 { "class" } else { "classes" });
        return true;
    } else if carried != *weights {
        tracing::info!("The weights already know {list}; add --keep-classes to start from that instead of afresh");
    }
    false
}

/// Whether the names only stand in for the indices: `0`, `class0` or `class_0`, and so on.
fn are_numbers(names: &[String]) -> bool {
    let number = |name: &String| name.trim_start_matches("class").trim_start_matches(['_', ' ']).parse().ok();
    names.iter().map(number).eq((0..names.len()).map(Some))
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(LISTED);
    let listed = names.take(LISTED).collect::<Vec<_>>().join(", ");
    if more == 0 { listed } else { format!("{listed} and {more} more") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_count_from_0_are_mere_numbers() {
        let found = ["0 1", "class_0 class_1", "class0", "1 0", "0 cat"];
        let found = found.map(|names| are_numbers(&names.split(' ').map(String::from).collect::<Vec<_>>()));
        assert_eq!(found, [true, true, true, false, false]);
    }
}
