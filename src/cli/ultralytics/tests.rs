//! Command lines and files in Ultralytics' form, against the flags that they should give.

use super::*;
use crate::cli::parser;

/// The words after the program's name. They must be ones that our parser takes.
fn translated(line: &str) -> Result<String> {
    let words = translate(["yolotrain"].into_iter().chain(line.split(' ')).map(OsString::from).collect(), &parser())?;
    parser().try_get_matches_from(&words).unwrap_or_else(|error| panic!("{line}: {words:?}: {error}"));
    let words: Vec<_> = words[1..].iter().map(|word| word.to_str().unwrap()).collect();
    Ok(words.join(" ").replace(" --project runs/detect --name train", ""))
}

#[test]
fn each_mode_becomes_its_subcommand() {
    for (theirs, ours) in [
        ("train data=d.yaml model=yolo11n.pt epochs=50", "train --weights yolo11n.pt --data d.yaml --epochs 50"),
        ("epochs=5 detect model=yolo11s.yaml train", "train --cfg yolo11s.yaml --weights= --epochs 5"),
        ("train model=m.yaml pretrained=w.pt", "train --cfg m.yaml --weights w.pt"),
        ("train model=w.pt pretrained=False", "train --cfg w.pt --weights="),
        ("train lr0=0.02 box=5 amp=false", "train --weights yolo26n.pt --no-amp --hyp lr0=0.02 box=5"),
        ("train resume model=last.pt epochs=9", "train --resume last.pt --epochs 9"),
        (
            "train model=w.pt batch=-1 device=[0,cuda:1] freeze=[3] cache cls_remap=False time=None",
            "train --weights w.pt --batch-size=-1 --device 0,1 --freeze 3 3 --cache ram --keep-classes False",
        ),
        (
            "mode=val model=w.pt split=test conf=0.1 plots=False",
            "val --weights w.pt --project runs/detect --name val --task test --conf-thres 0.1 --noplots",
        ),
        (
            "detect predict model=w.pt source=a,b.jpg classes=[0,2] save=False",
            "detect --weights w.pt --name predict --max-det 300 --source a,b.jpg --classes 0 2 --nosave",
        ),
        ("export model=w.pt format=onnx imgsz=[320,640]", "export --weights w.pt --format onnx --imgsz 320 640"),
    ] {
        assert_eq!(translated(theirs).unwrap(), ours);
    }
}

#[test]
fn slips_of_the_hand_are_forgiven_and_our_flags_mix_in() {
    let plain = translated("train model=w.pt cos_lr=True freeze=[1,2] close_mosaic=3").unwrap();
    for line in [
        "train model = w.pt cos_lr freeze=[1, 2] --close_mosaic=3",
        "train model= 'w.pt', cos_lr=TRUE, freeze =1,2 close_mosaic=9 close_mosaic=3",
    ] {
        assert_eq!(translated(line).unwrap(), plain);
    }
    assert_eq!(
        translated("train seed=1 --cfg tiny.yaml --hyp med --offline lr0=0.1").unwrap(),
        "train --seed 1 --cfg tiny.yaml --hyp med lr0=0.1 --offline"
    );
}

#[test]
fn our_own_command_lines_pass_untouched() {
    for line in ["--name a=b", "train --hyp lr0=0.1", "detect --source x=y.jpg", "convert a=b.pt", "export"] {
        assert_eq!(translated(line).unwrap(), line);
    }
}

#[test]
fn what_we_lack_is_refused_by_name() {
    for (line, message) in [
        ("train epoch=3", "epoch=3: there is no such key; the nearest is `epochs`"),
        ("train mosiac=0", "the nearest is `mosaic`"),
        ("val modle=w.pt", "the nearest is `model`"),
        ("segment train", "task=segment: only detection"),
        ("track source=a.mp4", "mode=track: there is no such mode"),
        ("train classes=[0]", "a dataset is used whole"),
        ("train freeze=[23.cv2]", "only whole layers"),
        ("train amp=maybe", "True or False"),
    ] {
        let error = translated(line).unwrap_err().to_string();
        assert!(error.contains(message), "{line}: {error}");
    }
}

#[test]
fn every_flag_in_the_table_exists_in_each_of_its_modes() {
    let parser = parser();
    for key in KEYS {
        let (Action::Value(flag)
        | Action::Tuned(flag, _)
        | Action::List(flag)
        | Action::If(flag)
        | Action::Unless(flag)) = key.action
        else {
            continue;
        };
        for mode in key.modes {
            let mut flags = parser.find_subcommand(mode.subcommand()).unwrap().get_arguments();
            assert!(flags.any(|arg| arg.get_long() == flag.strip_prefix("--")), "{mode:?} has no {flag}");
        }
    }
}

#[test]
fn an_args_yaml_gives_what_its_run_chose_and_never_its_folder() {
    let text = "task: detect\nmode: train\nmodel: yolo11n.pt\ndata: d.yaml\nepochs: 30\ntime: null\nworkers: 8\n\
                device: '0'\nname: pets\nexist_ok: true\npretrained: true\noptimizer: auto\nresume: last.pt\n\
                multi_scale: 0.0\nconf: null\niou: 0.7\nmax_det: 300\nformat: torchscript\nshow_labels: true\n\
                lr0: 0.01\nbox: 7.5\nmixup: 0.1\npose: 12.0\nfrom_another_version: 1\nsave_dir: /runs/detect/pets\n";
    assert_eq!(
        training_flags(text, "args.yaml").unwrap().unwrap().join(" "),
        "--weights yolo11n.pt --project runs/detect --name train --data d.yaml --epochs 30 --device 0 --name pets \
         --optimizer auto --hyp mixup=0.1"
    );
    let error = training_flags("mode: train\ntask: pose\n", "args.yaml").unwrap_err().to_string();
    assert!(error.starts_with("args.yaml:2: task=pose"), "{error}");
    assert!(training_flags("weights: w.pt\ncfg: ''\n", "opt.yaml").unwrap().is_none());
}
