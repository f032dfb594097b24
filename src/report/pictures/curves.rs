//! Line and scatter plots: the history of a run, a validation's four curves, and the search for hyperparameters.

use std::path::Path;

use image::RgbImage;

use super::canvas::{Align, BLUE, Canvas, Colour, INK, Pen, Rect, blank, class_colour};
use super::chart::{Axis, Chart, Series};
use super::{Album, Drawn, font};
use crate::metrics::results::{CURVE_POINTS, Curves, Validation};
use crate::report::{Columns, EpochRow, words};

const ORANGE: Colour = [240, 120, 0];
const GREY: Colour = [176, 184, 196];
/// With more classes than this their curves are grey and have no legend.
const LEGEND_LIMIT: usize = 20;

/// A sheet of small charts, and the area of each.
fn sheet(count: usize, columns: usize) -> (RgbImage, impl Fn(usize) -> Rect) {
    let (width, height) = (400, 380);
    let image = blank(columns as i32 * width + 10, count.div_ceil(columns) as i32 * height + 40);
    (image, move |index| {
        let (left, top) = ((index % columns) as i32 * width, (index / columns) as i32 * height);
        [left + 90, top + 55, left + width - 15, top + height - 45]
    })
}

fn footnote(image: &mut RgbImage, text: &str) {
    image.write(text, (image.width() as i32 / 2, image.height() as i32 - 24), Pen::new(20.0, Align::Centre));
}

/// `results.png`, with a mark on the `best` row.
pub fn history(columns: &Columns, rows: &[EpochRow], best: Option<&EpochRow>) -> Drawn {
    let (mut image, area) = sheet(10, 5);
    for (index, column) in [0, 1, 2, 3, 4, 7, 8, 9, 5, 6].into_iter().enumerate() {
        let point = |row: &EpochRow| Some(((row.epoch + 1) as f64, columns.measured(row, column)?));
        let points: Vec<_> = rows.iter().filter_map(point).collect();
        let x =
            Axis { whole_numbers: true, ticks: 6, ..Axis::around("", rows.iter().map(|row| (row.epoch + 1) as f64)) };
        let y = Axis::around("", points.iter().map(|point| point.1));
        let series = vec![
            Series::Dots(if points.len() <= 50 { points.clone() } else { Vec::new() }, BLUE, 3.5),
            Series::Line(points, BLUE, 2.0),
            Series::Dots(best.and_then(point).into_iter().collect(), ORANGE, 5.5),
        ];
        Chart { title: &columns.names()[column], x, y, series, text_size: 19.0 }.draw(&mut image, area(index))?;
    }
    let best = best.map(|row| format!(" The orange dot is the best, epoch {}.", row.epoch + 1));
    footnote(&mut image, &format!("By epoch.{}", best.unwrap_or_default()));
    Ok(image)
}

/// One chart of several runs: its title, and each run's points by epoch.
pub type Joint = (String, Vec<Vec<(f64, f64)>>);

/// The `charts`, with a colour for each of the `runs`.
pub fn histories(runs: &[&str], charts: &[Joint]) -> Drawn {
    const LINE: i32 = 28;
    let (mut sheet, area) = sheet(charts.len(), 4);
    for (index, (title, lines)) in charts.iter().enumerate() {
        let points = || lines.iter().flatten();
        let x = Axis { whole_numbers: true, ticks: 6, ..Axis::around("", points().map(|point| point.0)) };
        let y = Axis::around("", points().map(|point| point.1));
        let line = |(run, points): (usize, &Vec<(f64, f64)>)| match points.len() {
            1 => Series::Dots(points.clone(), class_colour(run), 4.0),
            _ => Series::Line(points.clone(), class_colour(run), 2.0),
        };
        let series = lines.iter().enumerate().map(line).collect();
        Chart { title, x, y, series, text_size: 19.0 }.draw(&mut sheet, area(index))?;
    }
    footnote(&mut sheet, "By epoch.");
    let (width, legend) = (sheet.width() as i32, runs.len() as i32 * LINE + 16);
    let mut image = blank(width, legend + sheet.height() as i32);
    image.paste(&sheet, (0, legend));
    for (run, name) in runs.iter().enumerate() {
        let y = 24 + LINE * run as i32;
        image.fill_rect([90, y - 3, 125, y + 3], class_colour(run));
        image.write(&font::fit(&words::printable(name), 20.0, width - 160), (137, y), Pen::new(20.0, Align::Start));
    }
    Ok(image)
}

/// Draws `evolve.png`: `fitness[generation]` against `values[generation][i]`, for each of `names`.
pub fn plot_evolution(folder: &Path, names: &[&str], values: &[Vec<f64>], fitness: &[f64]) {
    let Some(best) = (0..fitness.len()).max_by(|&a, &b| fitness[a].total_cmp(&fitness[b])) else { return };
    Album::new(folder).add("evolve.png", &|| {
        let (mut image, area) = sheet(names.len(), names.len().clamp(3, 6));
        for (index, name) in names.iter().enumerate() {
            let points: Vec<_> =
                values.iter().zip(fitness).map(|(values, &fitness)| (values[index], fitness)).collect();
            let title = &format!("{name} = {}", words::significant(points[best].0, 3));
            let x = Axis { ticks: 4, ..Axis::around("", points.iter().map(|point| point.0)) };
            let y = Axis::around("", fitness.iter().copied());
            let series = vec![Series::Dots(points.clone(), BLUE, 3.5), Series::Dots(vec![points[best]], ORANGE, 6.0)];
            Chart { title, x, y, series, text_size: 17.0 }.draw(&mut image, area(index))?;
        }
        let note = format!(
            "Fitness against each value, a dot for each generation. The orange one is the best: {:.4}.",
            fitness[best]
        );
        footnote(&mut image, &note);
        Ok(image)
    });
}

#[derive(Clone, Copy, PartialEq)]
pub enum Curve {
    PrecisionRecall,
    F1,
    Precision,
    Recall,
}

impl Curve {
    pub const ALL: [Self; 4] = [Self::PrecisionRecall, Self::F1, Self::Precision, Self::Recall];

    pub fn file_name(self) -> &'static str {
        ["PR_curve.png", "F1_curve.png", "P_curve.png", "R_curve.png"][self as usize]
    }

    pub fn title(self) -> &'static str {
        ["Precision by recall", "F1 by confidence", "Precision by confidence", "Recall by confidence"][self as usize]
    }

    fn axes(self) -> (&'static str, &'static str) {
        [("Recall", "Precision"), ("Confidence", "F1"), ("Confidence", "Precision"), ("Confidence", "Recall")]
            [self as usize]
    }

    fn of(self, curves: &Curves) -> &[f32] {
        [&curves.precision_by_recall, &curves.f1, &curves.precision, &curves.recall][self as usize]
    }
}

/// One of a validation's curves, for each class and for their mean.
pub fn curve(kind: Curve, results: &Validation) -> Drawn {
    let points = |values: &[f32]| {
        values.iter().enumerate().map(|(i, &y)| (i as f64 / (CURVE_POINTS - 1) as f64, f64::from(y))).collect()
    };
    let (mut series, mut legend) = (Vec::new(), Vec::new());
    let named = results.classes.len() <= LEGEND_LIMIT;
    // The line of a lone class would lie under the mean's.
    for (place, class) in results.classes.iter().enumerate().filter(|_| results.classes.len() > 1) {
        // A class keeps its boxes' colour, unless two in the legend could then share one.
        let colour = class_colour(if results.names.len() <= LEGEND_LIMIT { class.class } else { place });
        let (colour, width) = if named { (colour, 2.0) } else { (GREY, 1.0) };
        series.push(Series::Line(points(kind.of(&class.curves)), colour, width));
        if named {
            let name = font::fit(&font::name_in(&results.names, class.class), 22.0, 230);
            let score = (kind == Curve::PrecisionRecall).then(|| format!(" {:.3}", class.metrics.map50));
            legend.push((colour, name + &score.unwrap_or_default()));
        }
    }
    if !named {
        legend.push((GREY, format!("each of {} classes", results.classes.len())));
    }

    let mean = mean(kind, results);
    let confidence = results.best_confidence;
    let at_best = mean.get((confidence * (CURVE_POINTS - 1) as f64).round() as usize).copied().unwrap_or(0.0);
    series.push(Series::Line(points(&mean), INK, 4.0));
    let note = if kind == Curve::PrecisionRecall {
        format!("mAP50 {:.3}", results.metrics.map50)
    } else {
        series.push(Series::Dots(vec![(confidence, f64::from(at_best))], INK, 9.0));
        format!("{at_best:.3} at {confidence:.3}")
    };
    legend.insert(0, (INK, format!("mean: {note}")));

    let (mut image, (x, y)) = (blank(1300, 860), kind.axes());
    let (x, y) = (Axis::new(x, 0.0..1.0), Axis::new(y, -0.01..1.01));
    Chart { title: kind.title(), x, y, series, text_size: 26.0 }.draw(&mut image, [110, 70, 900, 765])?;
    for (line, (colour, text)) in legend.iter().enumerate() {
        let y = 84 + 33 * line as i32;
        image.fill_rect([925, y - 3, 960, y + 3], *colour);
        image.write(text, (972, y), Pen::new(22.0, Align::Start));
    }
    Ok(image)
}

/// F1's is the smoothed mean that the best confidence is read from.
fn mean(kind: Curve, results: &Validation) -> Vec<f32> {
    if kind == Curve::F1 {
        return results.mean_f1.clone();
    }
    let sum = |i: usize| results.classes.iter().filter_map(|class| kind.of(&class.curves).get(i)).sum::<f32>();
    (0..CURVE_POINTS).map(|i| sum(i) / results.classes.len().max(1) as f32).collect()
}
