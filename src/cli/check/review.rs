//! `check --weights`: runs a model over the dataset, and ranks the labels that it disagrees with.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use serde_json::{Value, json};

use crate::data::{Dataset, Sample, Task};
use crate::error::{Error, Result};
use crate::eval::disputes::{Cause, Dispute, disputes};
use crate::files::text::folded;
use crate::geometry::{Detection, Label, Original, Rect};
use crate::predict::Detector;
use crate::report::Bar;

/// Faint detections are wanted too, since they support a label.
pub const CONF_THRES: f32 = 0.05;

pub struct Finding<'a> {
    pub task: Task,
    pub sample: &'a Sample,
    pub dispute: Dispute,
}

/// A sample's labels in its own pixels.
pub fn in_pixels(sample: &Sample) -> impl Iterator<Item = Label<Original>> {
    let (width, height) = (sample.size.width as f32, sample.size.height as f32);
    sample
        .labels
        .iter()
        .map(move |label| Label { rect: label.rect.map(|x| x * width, |y| y * height), class: label.class })
}

/// All disputes, the model's surest first.
pub fn rank<'a>(dataset: &'a Dataset, detector: &Detector, single_cls: bool) -> Result<Vec<Finding<'a>>> {
    let classes = if single_cls {
        vec![Some(0); detector.names().len()]
    } else {
        match_classes(detector.names(), &dataset.names)?
    };
    let known: HashSet<_> = classes.iter().flatten().collect();
    let (samples, bar) = (super::samples(dataset), Bar::new("detecting"));
    let done = std::sync::atomic::AtomicUsize::new(0);
    let review = |&(task, sample): &(Task, &'a Sample)| {
        let found = detector.detect_file(&sample.path)?.into_iter().filter_map(|found| {
            let [x1, y1, x2, y2] = found.xyxy;
            Some(Detection { rect: Rect::new(x1, y1, x2, y2), score: found.confidence, class: classes[found.class]? })
        });
        let labels: Vec<_> = in_pixels(sample).collect();
        let mut disputes = disputes(&labels, &found.collect::<Vec<_>>());
        disputes.retain(|dispute| dispute.label.is_none_or(|label| known.contains(&label.class)));
        bar.set(done.fetch_add(1, std::sync::atomic::Ordering::Relaxed) + 1, samples.len());
        Ok(disputes.into_iter().map(|dispute| Finding { task, sample, dispute }).collect())
    };
    let findings = samples.par_iter().map(review).collect::<Result<Vec<Vec<_>>>>()?;
    let mut findings: Vec<_> = findings.into_iter().flatten().collect();
    findings.sort_by(|a, b| b.dispute.score.total_cmp(&a.dispute.score));
    Ok(findings)
}

/// The dataset's class for each of the model's.
fn match_classes(model: &[String], dataset: &[String]) -> Result<Vec<Option<u32>>> {
    let numbered = || dataset.iter().enumerate().rev().map(|(class, name)| (name, class as u32));
    let exact: HashMap<_, _> = numbered().collect();
    let loose: HashMap<_, _> = numbered().map(|(name, class)| (folded(name), class)).collect();
    let classes: Vec<_> = model.iter().map(|name| exact.get(name).or(loose.get(&folded(name))).copied()).collect();
    let known: HashSet<_> = classes.iter().flatten().collect();
    if known.is_empty() && model.len() == dataset.len() {
        tracing::warn!("the model has other class names than the dataset; they are matched by index");
        return Ok((0..model.len() as u32).map(Some).collect());
    } else if known.is_empty() {
        let cure = "give --weights a model that was trained on it, or add --single-cls";
        return Err(Error::input(format!("the model has none of the dataset's classes; {cure}")));
    }
    let unknown: Vec<_> = numbered().rev().filter(|(_, class)| !known.contains(class)).collect();
    if let Some((first, _)) = unknown.first() {
        tracing::warn!("labels of classes that the model lacks are not judged ({}, such as `{first}`)", unknown.len());
    }
    Ok(classes)
}

impl Finding<'_> {
    pub fn json(&self) -> Value {
        let Dispute { cause, score, label, detection } = &self.dispute;
        json!({
            "kind": cause,
            "score": score,
            "split": self.task,
            "image": self.sample.path.to_string_lossy(),
            "label": label.map(|label| json!({"class": label.class, "xyxy": label.rect.corners()})),
            "detection": detection.map(|found| json!({"class": found.class, "confidence": found.score, "xyxy": found.rect.corners()})),
        })
    }

    pub fn line(&self, names: &[String]) -> String {
        let Dispute { cause, score, label, detection } = &self.dispute;
        let shown = |class: u32, rect: Rect<Original>| {
            format!("{} at {:.0}, {:.0}, {:.0}, {:.0}", names[class as usize], rect.x1, rect.y1, rect.x2, rect.y2)
        };
        let label = label.map(|label| shown(label.class, label.rect)).unwrap_or_default();
        let found = detection.map(|found| shown(found.class, found.rect)).unwrap_or_default();
        let what = match cause {
            Cause::OtherClass => format!("wrong class? The label is {label}; the model finds {found}"),
            Cause::OtherBox => format!("misplaced? The label is {label}; the model finds {found}"),
            Cause::Unlabelled => format!("missing label? The model finds {found}"),
            Cause::Unseen => format!("nothing there? The model does not find {label}"),
        };
        format!("  {score:.2}  {}: {what}", self.sample.path.display())
    }
}
