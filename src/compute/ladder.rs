//! The order in which kernels are tried: matrix units, f16 and f32, then the same in WGSL, then the card's other API.
//! Within each of those ways, measured speed changes the order.

use serde::{Deserialize, Serialize};

use super::question::{Answer, Job, Question};
use crate::device::Target;
use crate::error::{Error, Result};
use crate::families::Spec;
use crate::gpu::{self, Path, Selection};

/// f16 halves the memory and its traffic, which timing convolutions does not show. So f32 must be this much faster.
const MIXED_BONUS: f64 = 1.5;
/// Keeps noise from deciding between equals.
const MATRIX_BONUS: f64 = 1.05;
/// 128 multiply-adds in each cycle at 2.5 GHz. Cores with a higher clock keep well under their peak in a convolution.
const MOST_FLOPS_OF_A_CORE: f64 = 128.0 * 2.0 * 2.5e9;

/// What the kernels are for, and which the flags allow.
#[derive(Clone, Debug)]
pub struct Wish {
    pub model: Spec,
    pub job: Job,
    pub mixed: bool,
    pub matrix: bool,
}

/// The ladder's result. A run keeps it, so that resuming on the same machine computes the same bits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chosen {
    /// Of the device, its driver, the API and the shader language.
    fingerprint: String,
    pub selection: Selection,
    pub flops_per_second: f64,
}

/// What the ladder needs to know of a [`Target`].
pub trait Way {
    fn fingerprint(&self) -> String;
    fn name(&self) -> String;
    fn paths(&self, wish: &Wish) -> Vec<Path>;
    fn has_tiles_worth_timing(&self) -> bool;
    /// More FLOP/s than it can reach without matrix units, where that is known.
    fn most_plain_flops(&self) -> Option<f64>;
    fn tuned(&self, selection: Selection) -> Result<Selection>;
}

impl Way for Target {
    fn fingerprint(&self) -> String {
        self.description.fingerprint()
    }

    fn name(&self) -> String {
        format!("{} with {}", self.description.api, self.description.shader_language)
    }

    fn paths(&self, wish: &Wish) -> Vec<Path> {
        gpu::paths(&self.profile, wish.mixed, wish.matrix)
    }

    fn has_tiles_worth_timing(&self) -> bool {
        !self.is_software()
    }

    fn most_plain_flops(&self) -> Option<f64> {
        self.profile.cores.map(|cores| cores as f64 * MOST_FLOPS_OF_A_CORE)
    }

    fn tuned(&self, selection: Selection) -> Result<Selection> {
        selection.tuned(self)
    }
}

type Ways<'a, W> = &'a dyn Fn() -> Box<dyn Iterator<Item = W> + 'a>;
type Ask<'a, W> = &'a dyn Fn(&W, &Question) -> Result<Answer>;

/// The first kernels that pass, or none. Says why each better-looking one is not taken.
pub fn climb<W: Way>(ways: Ways<W>, wish: &Wish, before: Option<&Chosen>, ask: Ask<W>) -> Result<Option<(W, Chosen)>> {
    if let Some(before) = before
        && let Some(way) = ways().find(|way| way.fingerprint() == before.fingerprint)
        && way.paths(wish).contains(&before.selection.path)
        && (Rung { way: &way, path: before.selection.path, ask }).passes(&before.selection, wish)?
    {
        return Ok(Some((way, before.clone())));
    }
    for way in ways() {
        if let Some(chosen) = best_of(&way, wish, ask)? {
            return Ok(Some((way, chosen)));
        }
    }
    Ok(None)
}

fn best_of<W: Way>(way: &W, wish: &Wish, ask: Ask<W>) -> Result<Option<Chosen>> {
    let mut untimed = way.paths(wish).into_iter();
    while untimed.len() > 0 {
        let mut timed = Vec::new();
        for path in untimed.by_ref() {
            let Some(Answer::Speed(speed)) = (Rung { way, path, ask }).ask(&Question::Speed(path))? else { continue };
            timed.push((path, speed));
            // The others cannot be as fast, so they are timed only if this one fails.
            if path.matrix && way.most_plain_flops().is_some_and(|most| speed > most) {
                break;
            }
        }
        if let Some(chosen) = fastest_that_passes(way, &timed, wish, ask)? {
            return Ok(Some(chosen));
        }
    }
    Ok(None)
}

fn fastest_that_passes<W: Way>(way: &W, timed: &[(Path, f64)], wish: &Wish, ask: Ask<W>) -> Result<Option<Chosen>> {
    let bonus = |has: bool, bonus| if has { bonus } else { 1.0 };
    let worth =
        |&(path, speed): &(Path, f64)| speed * bonus(path.mixed, MIXED_BONUS) * bonus(path.matrix, MATRIX_BONUS);
    let mut ranked = timed.to_vec();
    ranked.sort_by(|a, b| worth(b).total_cmp(&worth(a)));
    for &(path, speed) in &ranked {
        if let Some(selection) = (Rung { way, path, ask }).selection(wish)? {
            let usually_faster = timed.iter().take_while(|(other, _)| *other != path);
            for (other, slower) in usually_faster.filter(|other| worth(other) < worth(&(path, speed))) {
                tracing::info!("Not using {other}: on this GPU it takes {:.1} times as long", speed / slower);
            }
            return Ok(Some(Chosen { fingerprint: way.fingerprint(), selection, flops_per_second: speed }));
        }
    }
    Ok(None)
}

struct Rung<'a, W> {
    way: &'a W,
    path: Path,
    ask: Ask<'a, W>,
}

impl<W: Way> Rung<'_, W> {
    /// None after a failure, of which it warns.
    fn ask(&self, question: &Question) -> Result<Option<Answer>> {
        let (way, path) = (self.way.name(), self.path);
        let answer = (self.ask)(self.way, question).map_err(|error| {
            let cure = "close programs that fill the GPU's memory, or take a smaller model";
            Error::new(error.kind(), format!("while checking {path}: {error}; {cure}"))
        })?;
        let Answer::Failed(reason) = answer else { return Ok(Some(answer)) };
        let is_about_tiles = match question {
            Question::Tiles(_) => true,
            Question::Check(selection, ..) => *selection != Selection::by_rule(path),
            Question::Speed(_) | Question::Examine(..) => false,
        };
        let what = if is_about_tiles { "other tiles for " } else { "" };
        tracing::warn!("not using {what}{path} on {way}: {reason}. `yolotrain devices --forget` has it tried again");
        Ok(None)
    }

    /// The fastest tiles if they pass, else the profile's if those do.
    fn selection(&self, wish: &Wish) -> Result<Option<Selection>> {
        let (way, by_rule) = (self.way, Selection::by_rule(self.path));
        let measured = match way.has_tiles_worth_timing().then(|| self.ask(&Question::Tiles(self.path))).transpose()? {
            Some(Some(Answer::Tiles(measured))) => measured,
            _ => by_rule.clone(),
        };
        let fastest = way.tuned(measured)?;
        if fastest != by_rule && self.passes(&fastest, wish)? {
            return Ok(Some(fastest));
        }
        Ok(self.passes(&by_rule, wish)?.then_some(by_rule))
    }

    fn passes(&self, selection: &Selection, wish: &Wish) -> Result<bool> {
        Ok(self.ask(&Question::Check(selection.clone(), wish.model.clone(), wish.job))?.is_some())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::error::ErrorKind;
    use crate::gpu::runtime::Format;
    use crate::gpu::tiling::{Class, Size};

    const MATRIX: Path = Path { mixed: true, matrix: true };
    const HALF: Path = Path { mixed: true, matrix: false };
    const SINGLE: Path = Path { mixed: false, matrix: false };

    impl Way for &'static str {
        fn fingerprint(&self) -> String {
            self.name()
        }

        fn name(&self) -> String {
            (*self).into()
        }

        fn paths(&self, wish: &Wish) -> Vec<Path> {
            let all =
                [MATRIX, HALF, SINGLE].into_iter().filter(|path| !path.matrix || (*self == "spirv" && wish.matrix));
            all.filter(|path| !path.mixed || wish.mixed).collect()
        }

        fn has_tiles_worth_timing(&self) -> bool {
            true
        }

        fn most_plain_flops(&self) -> Option<f64> {
            Some(10.0)
        }

        fn tuned(&self, selection: Selection) -> Result<Selection> {
            Ok(selection)
        }
    }

    fn wish() -> Wish {
        let model = crate::families::load_spec("tiny".as_ref()).unwrap();
        Wish { model, job: Job::Inference, mixed: true, matrix: true }
    }

    /// Climbs on a card with these speeds, whose first `wrong` checks fail. Also gives the checks in their order.
    fn climbed(
        wish: &Wish,
        speeds: [f64; 3],
        wrong: usize,
        before: Option<&Chosen>,
    ) -> (Option<Chosen>, Vec<(&'static str, Path)>) {
        let checks = RefCell::new(Vec::new());
        let ask = |way: &&'static str, question: &Question| {
            Ok(match question {
                Question::Speed(path) => match speeds[usize::from(!path.matrix) + usize::from(!path.mixed)] {
                    0.0 => Answer::Failed("the driver crashed".into()),
                    speed => Answer::Speed(speed),
                },
                Question::Check(selection, ..) => {
                    checks.borrow_mut().push((*way, selection.path));
                    let is_wrong = checks.borrow().len() <= wrong;
                    if is_wrong { Answer::Failed("wrong".into()) } else { Answer::Passed(String::new(), None) }
                }
                Question::Tiles(_) | Question::Examine(..) => Answer::Failed("no tiles".into()),
            })
        };
        let found = climb(&|| Box::new(["spirv", "wgsl", "dx12"].into_iter()), wish, before, &ask).unwrap();
        (found.map(|(_, chosen)| chosen), checks.into_inner())
    }

    #[test]
    fn each_failure_leads_one_rung_down_until_none_is_left() {
        let (chosen, checks) = climbed(&wish(), [9.0, 3.0, 3.0], usize::MAX, None);
        let plain = |way| [(way, HALF), (way, SINGLE)];
        assert_eq!(checks, [&[("spirv", MATRIX)][..], &plain("spirv"), &plain("wgsl"), &plain("dx12")].concat());
        assert_eq!(chosen, None);
        assert_eq!(climbed(&wish(), [9.0, 3.0, 3.0], 3, None).0.unwrap().fingerprint, "wgsl");
    }

    #[test]
    fn a_path_that_is_right_but_slow_or_that_crashes_when_timed_is_not_chosen() {
        let path = |speeds| climbed(&wish(), speeds, 0, None).0.unwrap().selection.path;
        let speeds = [[9.0, 3.0, 3.0], [1.0, 3.0, 3.0], [0.0, 3.0, 4.0], [1.0, 1.0, 3.0]];
        assert_eq!(speeds.map(path), [MATRIX, HALF, HALF, SINGLE]);
    }

    #[test]
    fn a_run_keeps_its_choice_while_that_is_allowed_and_right_on_the_same_device() {
        let before = climbed(&wish(), [1.0, 3.0, 3.0], 0, None).0.unwrap();
        let again =
            |wish: &Wish, wrong, before: &Chosen| climbed(wish, [9.0, 3.0, 3.0], wrong, Some(before)).0.unwrap();
        assert_eq!(again(&wish(), 0, &before), before);
        assert_eq!(again(&wish(), 1, &before).selection.path, MATRIX);
        assert_eq!(again(&Wish { mixed: false, ..wish() }, 0, &before).selection.path, SINGLE);
        assert_eq!(again(&wish(), 0, &Chosen { fingerprint: "other".into(), ..before }).selection.path, MATRIX);
    }

    /// The questions that a card gets whose matrix units have this speed and a faster tile, and whose first `wrong`
    /// checks fail.
    fn questions(speed: f64, wrong: usize) -> Vec<&'static str> {
        let asked = RefCell::new(Vec::new());
        let ask = |_: &&'static str, question: &Question| {
            let checks = asked.borrow().iter().filter(|it: &&&str| it.starts_with("check")).count();
            let verdict =
                if checks < wrong { Answer::Failed("wrong".into()) } else { Answer::Passed(String::new(), None) };
            let (class, profile) =
                (Class { weights: false, size: Size::Wide }, crate::device::profile::examples()[0].1);
            let (name, answer) = match question {
                Question::Speed(path) => ("speed", Answer::Speed(if path.matrix { speed } else { 3.0 })),
                Question::Tiles(path) => {
                    let measured = vec![(class, class.tiles(Format::Half, &profile)[1])];
                    ("tiles", Answer::Tiles(Selection { measured, ..Selection::by_rule(*path) }))
                }
                Question::Check(it, ..) => (if it.measured.is_empty() { "check rule" } else { "check tiles" }, verdict),
                Question::Examine(..) => unreachable!(),
            };
            asked.borrow_mut().push(name);
            Ok(answer)
        };
        climb(&|| Box::new(["spirv"].into_iter()), &wish(), None, &ask).unwrap().unwrap();
        asked.into_inner()
    }

    #[test]
    fn matrix_units_that_nothing_else_can_match_are_timed_alone_and_wrong_tiles_leave_the_profiles() {
        assert_eq!(questions(9.0, 0), ["speed", "speed", "speed", "tiles", "check tiles"]);
        assert_eq!(questions(11.0, 0), ["speed", "tiles", "check tiles"]);
        assert_eq!(questions(11.0, 1), ["speed", "tiles", "check tiles", "check rule"]);
        assert_eq!(questions(11.0, 2)[4..], ["speed", "speed", "tiles", "check tiles"]);
    }

    #[test]
    fn a_lack_of_memory_ends_the_climb() {
        let ask = |_: &&'static str, _: &Question| Err(Error::new(ErrorKind::OutOfMemory, "no room"));
        let error = climb(&|| Box::new(["spirv", "wgsl"].into_iter()), &wish(), None, &ask).unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("smaller model"), "{error}");
    }
}
