//! What a mirror cannot show: the fallback between addresses, and the room that several archives need.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;

use super::*;

fn empty_zip() -> Vec<u8> {
    zip::ZipWriter::new(Cursor::new(Vec::new())).finish().unwrap().into_inner()
}

/// The address of a server on this machine that gives every request this answer.
fn serve(status: &'static str, length: u64, body: Vec<u8>) -> &'static str {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address.leak()
}

#[test]
#[cfg_attr(not(has_no_proxy), ignore = "a proxy would stand between the test and its servers")]
fn the_next_address_is_tried_after_an_error_or_a_web_page() {
    let zip = empty_zip();
    let folders = [
        serve("404 Gone", 0, Vec::new()),
        serve("200 OK", 6, b"<html>".into()),
        serve("200 OK", zip.len() as u64, zip),
    ];
    let source = Source { folders: folders.to_vec().leak(), ..COCO128.source() };
    let folder = tempfile::tempdir().unwrap();
    fetch(&source, folder.path(), &Network::default(), &|_, _, _| ()).unwrap();
    assert_eq!(fs::read(folder.path().join("coco128.zip")).unwrap(), empty_zip());
}

#[test]
fn an_archive_that_fits_only_without_its_contents_is_refused_at_its_first_byte() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = fs4::available_space(folder.path()).unwrap() / 4 * 3;
    let direct = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let (address, source) = (serve("200 OK", bytes, Vec::new()), Source { bytes, ..COCO128.source() });
    let end = transfer::complete(&direct, address, &folder.path().join("part"), &source, &|_, _| ());
    assert!(matches!(end, Err(transfer::Failure::Disk(error)) if error.to_string().contains("make room")));
}

#[test]
fn the_disk_must_hold_all_contents_and_the_last_archive() {
    let folder = tempfile::tempdir().unwrap();
    let peak = || peak_bytes([&COCO_LABELS, &COCO_VAL, &COCO_TRAIN].map(Archive::source).into_iter(), folder.path());
    assert_eq!(peak(), (500 + 816 + 2 * 19_337) * 1_000_000);
    fs::write(folder.path().join("train2017.zip.part"), [0; 1000]).unwrap();
    assert_eq!(peak(), 39_990_000_000 - 1000);
}

#[test]
fn a_stopped_unpacking_leaves_nothing_but_the_users_own_archive() {
    for (ours, complete) in [(true, false), (true, true), (false, true)] {
        let folder = tempfile::tempdir().unwrap();
        let (path, target) = (folder.path().join("coco128.zip"), folder.path().join("coco128"));
        let mut zip = zip::ZipWriter::new(File::create(&path).unwrap());
        for part in ["images", "labels"] {
            zip.start_file(format!("coco128/{part}/train2017/a"), zip::write::SimpleFileOptions::default()).unwrap();
            if complete {
                fs::create_dir_all(target.join(part).join("train2017/a")).unwrap();
            }
        }
        zip.finish().unwrap();
        fs::create_dir_all(unpack::staging(&path).join("images/half")).unwrap();
        if ours {
            File::create(receipt(&path)).unwrap();
        }
        dataset(&target, &[&COCO128], &Network { offline: true, mirror: None }, &|_| Ok(()), &|_, _, _| ()).unwrap();
        assert!(COCO128.is_in(&target) && !target.join("images/half").exists());
        assert_eq!([path.exists(), receipt(&path).exists(), unpack::staging(&path).exists()], [!ours, false, false]);
    }
}
