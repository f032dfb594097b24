//! The parser as a whole.

use clap::error::ErrorKind;

/// Each subcommand's flags and their other spellings, in version 0.1.0.
const RELEASED: [(&str, &str); 4] = [
    (
        "train",
        "api batch-size cache cfg close-mosaic config cos-lr data device epochs evolve exist-ok fraction freeze \
         help hyp image-weights imgsz label-smoothing mirror multi-scale name no-amp no-matrix noautoanchor \
         noplots nosave noval offline optimizer patience project quad rect resume save-json save-minutes \
         save-period seed single-cls sync-bn time val-device val-period weights workers batch img img-size bucket \
         entity upload_dataset bbox_interval artifact_alias local_rank",
    ),
    (
        "val",
        "api augment batch-size conf-thres data device exist-ok half help imgsz iou-thres max-det mirror name \
         no-matrix noplots offline project save-conf save-json save-txt single-cls task verbose weights workers \
         batch conf iou img img-size",
    ),
    (
        "detect",
        "agnostic-nms api augment classes conf-thres device exist-ok half help hide-conf hide-labels imgsz \
         iou-thres json line-thickness max-det mirror name no-matrix nosave offline project save-conf save-crop \
         save-txt source vid-stride weights workers conf iou img img-size",
    ),
    ("export", "dynamic format help imgsz mirror offline output weights include img img-size"),
];

#[test]
fn every_abbreviation_of_the_first_release_still_means_the_same() {
    let mut parser = super::parser();
    for (subcommand, flags) in RELEASED {
        let mut parse = |flag: &str| {
            let parsed = parser.try_get_matches_from_mut(["yolotrain", subcommand, &format!("--{flag}")]);
            let ids = |matches: clap::ArgMatches| matches.subcommand().unwrap().1.ids().cloned().collect::<Vec<_>>();
            parsed.map(ids).map_err(|error| (error.kind(), error.to_string()))
        };
        for flag in flags.split(' ') {
            let whole = parse(flag);
            assert!(!matches!(whole, Err((ErrorKind::UnknownArgument, _))), "{subcommand} --{flag}");
            let meanings: Vec<_> =
                flags.split(' ').filter(|other| other[..1] == flag[..1]).map(|other| (other, parse(other))).collect();
            for short in (1..flag.len()).map(|length| &flag[..length]) {
                if meanings.iter().all(|(other, meaning)| !other.starts_with(short) || *meaning == whole) {
                    assert_eq!(parse(short), whole, "{subcommand} --{short}");
                }
            }
        }
    }
}

#[test]
fn a_negative_number_is_a_wrong_value_of_its_flag() {
    for words in [&["--epochs", "-1"][..], &["train", "--seed", "-1"], &["detect", "--conf-thres", "-0.5"]] {
        let error = super::parser().try_get_matches_from([&["yolotrain"], words].concat()).unwrap_err();
        assert!(error.kind() == ErrorKind::ValueValidation && error.to_string().contains("use a "), "{error}");
    }
}
