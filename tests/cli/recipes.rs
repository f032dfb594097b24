//! Each family trains by its own recipe, from our flags and from Ultralytics' command line.

use crate::harness::{Scratch, train};

const V5_COLUMNS: &str = "epoch,train/box_loss,train/obj_loss,train/cls_loss,metrics/precision,metrics/recall,\
                          metrics/mAP_0.5,metrics/mAP_0.5:0.95,val/box_loss,val/obj_loss,val/cls_loss,x/lr0,x/lr1,x/lr2";
const V8_COLUMNS: &str = "epoch,time,train/box_loss,train/cls_loss,train/dfl_loss,metrics/precision(B),metrics/recall(B),\
                          metrics/mAP50(B),metrics/mAP50-95(B),val/box_loss,val/cls_loss,val/dfl_loss,lr/pg0,lr/pg1,lr/pg2";

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn header(scratch: &Scratch, file: &str) -> String {
    scratch.read(file).lines().next().unwrap().replace(' ', "")
}

/// Trains three epochs, and the last two again from a checkpoint. Returns the log and the rows.
fn train_and_resume(scratch: &Scratch, flags: &str, columns: &str) -> (String, Vec<Vec<f64>>) {
    let flags = format!("--epochs 3 --save-period 3 --noplots {flags}");
    let log = scratch.run(&train(&words(&flags))).succeeded().stderr;
    scratch.run(&words("--resume runs/train/exp/weights/epoch0.mpk --name again")).succeeded();
    let [(rows, best), again] = ["exp", "again"].map(|run| {
        let file = format!("runs/train/{run}/results.csv");
        assert_eq!(header(scratch, &file), columns);
        let mut rows = scratch.table(&file);
        if columns.starts_with("epoch,time") {
            assert!(rows.is_sorted_by(|earlier, later| earlier[1] < later[1]), "{rows:?}");
            rows.iter_mut().for_each(|row| _ = row.remove(1));
        }
        (rows, std::fs::read(scratch.path(&format!("runs/train/{run}/weights/best.mpk"))).unwrap())
    });
    assert_eq!(rows, again.0);
    assert!(rows.len() == 3 && best == again.1, "the best models differ");
    // Both splits have a loss of each kind.
    assert!(rows.iter().all(|row| [1, 2, 3, 8, 9, 10].iter().all(|&at| row[at] > 0.0 && row[at] < 1e3)), "{rows:?}");
    (log, rows)
}

#[test]
fn yolov5_resumes_exactly() {
    let (log, rows) = train_and_resume(&Scratch::with_dataset(), "", V5_COLUMNS);
    assert!(log.contains("  obj ") && log.contains("GFLOPs at 64 px") && rows[0][0] == 0.0, "{log}");
}

#[test]
fn yolov7_resumes_exactly_with_its_own_hyperparameters() {
    let scratch = Scratch::with_dataset();
    train_and_resume(&scratch, "--cfg yolov7-tiny --cache-images", V5_COLUMNS);
    let settings = scratch.read("runs/train/exp/opt.yaml");
    assert!(["cos_lr: true", "paste_in: 0.05", "loss_ota: 1"].iter().all(|line| settings.contains(line)), "{settings}");
}

#[test]
fn yolov8_resumes_exactly_with_the_automatic_optimiser_and_gradients_that_outlive_an_epoch() {
    let scratch = Scratch::with_dataset();
    let (log, rows) = train_and_resume(&scratch, "--cfg yolov8n --close-mosaic 1 --hyp lr0=0.5 obj=2", V8_COLUMNS);
    for part in ["AdamW at lr0 0.001429", "lr0 0.5 is ignored", "`obj`", "  dfl "] {
        assert!(log.contains(part), "no {part} in {log}");
    }
    assert!(rows[2][0] == 3.0 && (rows[2][11] / (0.001429 * 0.34) - 1.0).abs() < 1e-5, "{rows:?}");
    assert!(scratch.read("runs/train/exp/hyp.yaml").contains("box: 7.5"));
}

#[test]
fn yolo26_resumes_exactly_under_musgd() {
    let columns = V8_COLUMNS.replace("dfl", "l1") + ",lr/pg3,lr/pg4,lr/pg5,lr/pg6,lr/pg7";
    train_and_resume(&Scratch::with_dataset(), "--cfg yolo26n --optimizer MuSGD --hyp nbs=4", &columns);
}

#[test]
fn a_search_has_its_familys_genes() {
    let scratch = Scratch::with_dataset();
    scratch.run(&train(&words("--cfg yolov8n --epochs 1 --evolve 1 --noplots"))).succeeded();
    let log = scratch.run(&words("--resume --evolve 2")).succeeded().stderr;
    assert!(log.contains("hyp_evolve.yaml --optimizer AdamW"), "{log}");
    let (columns, rows) = (header(&scratch, "runs/evolve/exp/evolve.csv"), scratch.table("runs/evolve/exp/evolve.csv"));
    assert!(columns.starts_with("metrics/precision(B),") && columns.contains(",dfl,") && !columns.contains("obj"));
    assert!(rows.len() == 2 && rows[0][7] == 0.001429 && rows[0][7..] != rows[1][7..], "{rows:?}");
}

#[test]
fn a_gain_of_another_family_is_warned_of() {
    let log = Scratch::with_dataset().run(&train(&words("--epochs 1 --noplots --hyp box=7.5"))).succeeded().stderr;
    assert!(log.contains("warning: --hyp: box 7.5 suits YOLOv5u, YOLOv8"), "{log}");
}

#[test]
fn ultralytics_commands_train_validate_predict_and_export() {
    let scratch = Scratch::with_dataset();
    let run = |line: &str| scratch.run(&words(line));
    run("train data=set/data.yaml model=yolo11n.yaml epochs=1 imgsz=64 batch=3 device=cpu").succeeded();
    assert_eq!(header(&scratch, "runs/detect/train/results.csv"), V8_COLUMNS);
    run("train resume model=runs/detect/train/weights/last.pt epochs=2").succeeded();
    assert_eq!(scratch.table("runs/detect/train/results.csv").len(), 2);

    let model = "model=runs/detect/train/weights/best.pt";
    run(&format!("val {model} device=cpu plots=False")).succeeded();
    run(&format!("predict {model} source=set/images device=cpu")).succeeded();
    run(&format!("export {model} format=onnx imgsz=64")).succeeded();
    for file in ["train/results.png", "val/metrics.json", "predict/0.png", "train/weights/best.onnx"] {
        assert!(scratch.path("runs/detect").join(file).is_file(), "{file}");
    }
    run("train epoch=3").failed(2, &["the nearest is `epochs`"]);

    scratch.write(
        "args.yaml",
        format!(
            "mode: train\n{}\ndata: set/data.yaml\nimgsz: 64\nname: train\nexist_ok: true\n\
                                        epochs: 100\nmixup: 0.25\nplots: false\n",
            model.replace('=', ": ")
        ),
    );
    run("--config args.yaml --epochs 1 --device cpu").succeeded();
    assert!(scratch.read("runs/detect/train2/hyp.yaml").contains("mixup: 0.25"));
}

#[test]
fn classes_are_kept_by_name_by_default_or_on_request() {
    for (cfg, by_default) in [("tiny", false), ("yolov8n", true)] {
        let scratch = Scratch::with_dataset();
        scratch.write("set/data.yaml", "train: images\nval: images\nnames: [cat, dog]\n");
        scratch.write("set/more.yaml", "train: images\nval: images\nnames: [bird, Dog, cat]\n");
        let log =
            |flags: &str| scratch.run(&train(&words(&format!("--epochs 1 --noplots {flags}")))).succeeded().stderr;
        log(&format!("--cfg {cfg}"));
        let again = "--data set/more.yaml --cfg= --weights runs/train/exp/weights/best.mpk";
        let (usual, other) = (log(again), log(&format!("{again} --keep-classes {}", !by_default)));
        let kept = "Kept 2 of 3 classes by name: Dog, cat";
        assert_eq!([usual.contains(kept), other.contains(kept)], [by_default, !by_default], "{usual}{other}");
        assert_eq!(usual.contains("--keep-classes"), !by_default, "{usual}");
    }
}
