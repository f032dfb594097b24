//! The released `yolov5n.pt`, read by our own reader.

use crate::families::Architecture;
use crate::net::params::fresh_weights;
use crate::{checkpoint, support};

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn the_released_file_gives_its_graph_anchors_and_names() {
    let path = support::shared("weights/yolov5n.pt");
    let found = checkpoint::load(&path).unwrap();
    assert_eq!(found.architecture("yolov5n.pt").unwrap().graph, Architecture::named("yolov5n", |_| ()).graph);
    assert!(found.spec.fits_first_format());
    assert_eq!(found.weights.len(), 349);
    assert_eq!(found.weights["model.24.anchors"].values[..4], [10.0, 13.0, 16.0, 30.0].map(|pixels| pixels / 8.0));
    assert_eq!((found.names.len(), &*found.names[0], &*found.names[79]), (80, "person", "toothbrush"));
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn converted_weights_are_unchanged_and_transfer_343_of_349_items() {
    let path = support::shared("weights/yolov5n.pt");
    let folder = tempfile::tempdir().unwrap();
    let (original, converted) = (checkpoint::load(&path).unwrap(), folder.path().join("yolov5n.mpk"));
    original.save(&converted).unwrap();
    let mut found = checkpoint::load_for_transfer(&converted).unwrap();
    assert!(found == original);

    found.spec.nc = 3;
    let model = Architecture::build(&found.spec, "yolov5n.mpk").unwrap();
    let mut fresh = fresh_weights(&model.graph, 0);
    assert_eq!((model.transfer(&found.weights, &mut fresh, true), fresh.len()), (343, 349));
}
