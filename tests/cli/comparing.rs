//! `compare`, on run folders that the tests write.

use serde_json::json;

use crate::harness::Scratch;
use crate::outputs::json;

/// A finished YOLOv5 run, and one of Ultralytics' that is still going.
fn runs() -> Scratch {
    let scratch = Scratch::new();
    let ours = "epoch, train/obj_loss, metrics/precision, metrics/recall, metrics/mAP_0.5, metrics/mAP_0.5:0.95\n";
    scratch.write(
        "runs/train/exp9/results.csv",
        format!("{ours}0, 2, 0.1, 0.1, 0.9, 0.30\n1, nan, 0.2, 0.2, 0.1, 0.31\n"),
    );
    scratch.write("runs/train/exp9/opt.yaml", "name: exp9\nimgsz: 64\nweights: <b>.pt\nhyp: {lr0: 0.01, box: 1}\n");
    let classes = json!([{"name": "cat", "map50_95": 0.25}]);
    let figures = json!({"precision": 0.5, "recall": 0.5, "map50": 0.875, "map50_95": 0.25, "images": 1, "instances": 1, "classes": classes});
    scratch.write("runs/train/exp9/metrics.json", figures.to_string());
    let theirs =
        "epoch,time,train/dfl_loss,metrics/precision(B),metrics/recall(B),metrics/mAP50(B),metrics/mAP50-95(B)\r\n";
    scratch.write(
        "runs/train/exp10/results.csv",
        format!("\u{feff}{theirs}1,1,2,0.1,0.1,0.9,0.30\r\n2,2,1,0.2,0.2,0.1,0.31\r\n"),
    );
    scratch.write("runs/train/exp10/opt.yaml", "name: exp10\nimgsz: 64\nhyp: {lr0: 0.02, box: 1}\n");
    scratch
}

#[test]
fn runs_are_tabled_with_only_the_settings_that_differ() {
    let scratch = runs();
    let found = json(&scratch.run(&["compare", "runs/train", "--json"]).succeeded());
    let of = |key: &str| [0, 1].map(|run| found["runs"][run][key].clone());
    // Each definition has its own fitness.
    assert_eq!([of("best_epoch"), of("map50")], [[json!(1), json!(2)], [json!(0.875), json!(0.1)]]);
    assert_eq!(found["settings"], json!({"hyp.lr0": ["0.01", "0.02"], "weights": ["<b>.pt", null]}));
    assert!(
        found["cautions"][0].to_string().contains("definitions") && found["cautions"][1].to_string().contains("exp10")
    );

    let page = scratch.read("runs/compare/exp/compare.html");
    assert!(page.contains("&lt;b&gt;.pt") && !page.contains("<b>") && page.contains("data:image/png"));
    let stdout = scratch.run(&["compare", "runs/train/exp10", "runs/train/exp9"]).succeeded().stdout;
    let row = |first: &str| {
        stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()).find(|row| row.first() == Some(&first))
    };
    assert_eq!([row("cat").unwrap(), row("hyp.lr0").unwrap()], [["cat", "-", "0.250"], ["hyp.lr0", "0.02", "0.01"]]);
}

#[test]
fn what_is_no_run_is_named() {
    let scratch = runs();
    scratch.run(&["compare", "runs/train/exp9", "gone"]).failed(2, &["gone: no such folder"]);
    for text in ["a,b\n1,2\n", "a,b\n1\n", "a\nx\n", ""] {
        scratch.write("runs/train/exp10/results.csv", text);
        scratch.run(&["compare", "runs/train"]).failed(2, &["exp10", "results.csv"]);
    }
    assert!(!scratch.path("runs/compare").exists());
}
