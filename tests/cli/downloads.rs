//! Downloads, from a server that each test starts on this machine. No test may reach any other.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use zip::write::SimpleFileOptions;

use crate::harness::{Outcome, Scratch};
use crate::support::shared;

const DATASET: &str = "cache/datasets/coco128";
const LABEL: &str = "0 0.5 0.5 0.2 0.2\n";

struct Request {
    /// How many came before it.
    number: usize,
    /// In lower case.
    head: String,
}

impl Request {
    fn target(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    fn range(&self) -> Option<usize> {
        self.head.split_once("range: bytes=")?.1.split_once('-')?.0.parse().ok()
    }

    /// The answer of a server that knows ranges.
    fn answer_with(&self, file: &[u8]) -> Vec<u8> {
        let size = file.len();
        match self.range() {
            None => response("200 OK", file),
            Some(from) if from >= size => response(&format!("416 Too Far\r\nContent-Range: bytes */{size}"), b""),
            Some(from) => {
                response(&format!("206 Part\r\nContent-Range: bytes {from}-{}/{size}", size - 1), &file[from..])
            }
        }
    }
}

fn response(status: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

struct Server {
    /// `127.0.0.1:PORT`.
    host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    fn listen(serve: impl Fn(&Request, TcpStream) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for (number, stream) in listener.incoming().flatten().enumerate() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request = Request { number, head: lines.collect::<Vec<_>>().join("\n").to_lowercase() };
                let mut requests = requests.lock().unwrap();
                serve(&request, stream);
                requests.push(request);
            }
        });
        server
    }

    fn new(answer: impl Fn(&Request) -> Vec<u8> + Send + 'static) -> Self {
        Self::listen(move |request, mut stream| drop(stream.write_all(&answer(request))))
    }

    fn of_file(file: Vec<u8>) -> Self {
        Self::new(move |request| request.answer_with(&file))
    }

    fn seen<T>(&self, read: impl Fn(&Request) -> T) -> Vec<T> {
        self.requests.lock().unwrap().iter().map(read).collect()
    }

    fn targets(&self) -> Vec<String> {
        self.seen(|request| request.target().to_owned())
    }

    /// The only way that a test goes online: with this server as the mirror, and no proxy.
    fn command(&self, scratch: &Scratch, args: &[&str]) -> Command {
        let mut command = scratch.command(args);
        for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "yolotrain_offline"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command.env("YOLOTRAIN_MIRROR", format!("http://{}/files/", self.host));
        command.env("YOLOTRAIN_DATASETS_DIR", scratch.path("cache/datasets"));
        command
    }

    fn run(&self, scratch: &Scratch, args: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(scratch, args))
    }
}

/// Entries are stored as they are, so that a test can find and change their bytes.
fn zip_with(files: &[(&str, &str)], more: impl FnOnce(&mut zip::ZipWriter<Cursor<Vec<u8>>>)) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in files {
        zip.start_file(name, SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored)).unwrap();
        zip.write_all(text.as_bytes()).unwrap();
    }
    more(&mut zip);
    zip.finish().unwrap().into_inner()
}

const FILES: [(&str, &str); 3] = [
    ("coco128/images/train2017/a.jpg", "a photo"),
    ("coco128/labels/train2017/a.txt", LABEL),
    ("__MACOSX/coco128/._a.jpg", "not part of the dataset"),
];

fn coco128() -> Vec<u8> {
    zip_with(&FILES, |_| ())
}

/// The files of the datasets folder, its locks aside.
fn unpacked(scratch: &Scratch) -> Vec<String> {
    let root = scratch.path("cache/datasets");
    let files =
        walkdir::WalkDir::new(&root).sort_by_file_name().into_iter().flatten().filter(|e| !e.file_type().is_dir());
    let names = files.map(|entry| entry.path().strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/"));
    names.filter(|name| !name.ends_with(".lock")).collect()
}

#[track_caller]
fn assert_whole(scratch: &Scratch) {
    assert_eq!(unpacked(scratch), [FILES[0].0, FILES[1].0]);
    assert_eq!(scratch.read(&format!("{DATASET}/labels/train2017/a.txt")), LABEL);
}

#[test]
fn a_dataset_is_fetched_once_even_by_runs_that_start_together() {
    let (scratch, server) = (Scratch::new(), Server::of_file(coco128()));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let printed = server.run(&scratch, &["download", "coco128"]).succeeded().stdout;
                assert_eq!(std::path::Path::new(printed.trim_end()), scratch.path(DATASET));
            });
        }
    });
    assert_whole(&scratch);
    assert_eq!(server.targets(), ["/files/coco128.zip"]);
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let (scratch, size) = (Scratch::new(), coco128().len());
    let server = Server::new(|request| {
        let answer = request.answer_with(&coco128());
        match request.number {
            0 => response("503 Busy", b"later"),
            1 => answer[..answer.len() - 100].to_vec(),
            _ if request.target() != "/moved" => response("302 Found\r\nLocation: /moved", b""),
            _ => answer,
        }
    });
    server.run(&scratch, &["download", "coco128"]).succeeded();
    assert_whole(&scratch);
    assert_eq!(server.seen(Request::range), [None, None, Some(size - 100), Some(size - 100)]);
}

#[test]
fn what_a_killed_run_left_is_used_if_it_can_be() {
    let (zip, size) = (coco128(), coco128().len());
    let ranges = |part: &[u8], server: Server| {
        let scratch = Scratch::new();
        scratch.write("cache/datasets/coco128.zip.part", part);
        scratch.write("cache/datasets/coco128.zip.unpacking/images/train2017/half.jpg", "");
        server.run(&scratch, &["download", "coco128"]).succeeded();
        assert_whole(&scratch);
        server.seen(Request::range)
    };
    assert_eq!(ranges(&zip[..50], Server::of_file(coco128())), [Some(50)]);
    assert_eq!(ranges(&zip, Server::of_file(coco128())), [Some(size)]);
    assert_eq!(ranges(&zip.repeat(2), Server::of_file(coco128())), [Some(2 * size), None]);
    assert_eq!(ranges(&zip[..50], Server::new(|_| response("200 No Ranges", &coco128()))), [Some(50)]);
}

#[test]
fn a_failed_download_says_which_file_to_put_where() {
    for (status, tries) in [("404 Not Found", 1), ("500 Internal Server Error", 3)] {
        let (scratch, server) = (Scratch::new(), Server::new(move |_| response(status, b"")));
        let mirror = format!("http://me:secret@{}", server.host);
        let outcome = server.run(&scratch, &["download", "coco128", "--mirror", &mirror]);
        let outcome = outcome.failed(1, &[status, &format!("get http://***@{}/coco128.zip", server.host), "put it at"]);
        assert!(!outcome.stderr.contains("secret"), "{}", outcome.stderr);
        assert_eq!(server.seen(|request| request.head.contains("authorization: basic")), vec![true; tries]);
    }
}

#[test]
fn offline_names_the_file_and_takes_it_when_it_is_brought() {
    let (scratch, server) = (Scratch::new(), Server::of_file(coco128()));
    let refused = server.run(&scratch, &["download", "coco128", "--offline"]).failed(2, &["--offline"]);
    let place = refused.stderr.split_once("put it at ").unwrap().1.trim_end();
    scratch.write(place, coco128());
    server.run(&scratch, &["download", "coco128", "--offline"]).succeeded();
    std::fs::remove_file(place).expect("the user's own archive is kept");
    assert_whole(&scratch);

    let mut by_variable = server.command(&scratch, &["download", "yolov5s.mpk"]);
    Outcome::of(by_variable.env("YOLOTRAIN_OFFLINE", "1")).failed(2, &["yolov5s.pt is missing", "put it at"]);
    assert!(server.targets().is_empty());
}

#[test]
fn an_unsound_archive_leaves_nothing_behind() {
    let and = |name: &'static str| zip_with(&[FILES[0], FILES[1], (name, "out")], |_| ());
    let link = zip_with(&FILES, |zip| zip.add_symlink("coco128/up", "..", SimpleFileOptions::default()).unwrap());
    let zeros = zip_with(&FILES, |zip| {
        zip.start_file("coco128/zeros", SimpleFileOptions::default()).unwrap();
        zip.write_all(&vec![0; 4 << 20]).unwrap();
    });
    let mut flipped = coco128();
    let at = flipped.windows(LABEL.len()).position(|bytes| bytes == LABEL.as_bytes()).unwrap();
    flipped[at] = b'1';
    for (archive, fault) in [
        (and("coco128/../../escaped"), "outside the folder"),
        (link, "is a link"),
        (zeros, "would grow"),
        (flipped, "damaged"),
        (b"<html>Sign in to this network</html>".to_vec(), "not a zip file"),
        (zip_with(&FILES[..1], |_| ()), "no files in coco128/labels/train2017"),
    ] {
        let scratch = Scratch::new();
        Server::of_file(archive).run(&scratch, &["download", "coco128"]).failed(2, &["coco128.zip", fault]);
        assert_eq!(unpacked(&scratch), [""; 0], "{fault}");
        assert!(!scratch.path("cache/escaped").exists());
    }
}

#[test]
fn a_file_of_the_wrong_size_or_hash_is_refused() {
    let scratch = Scratch::new();
    let endless = Server::new(|_| b"HTTP/1.1 200 OK\r\nContent-Length: 900000000000\r\n\r\n".to_vec());
    endless.run(&scratch, &["download", "yolov5n"]).failed(1, &["not the file that was asked for"]);
    Server::of_file(b"other".to_vec()).run(&scratch, &["download", "yolov5n"]).failed(1, &["should be 4f180cf2"]);
    let left: Vec<_> =
        scratch.path("cache/weights").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, [".yolov5n.lock"]);
}

#[test]
#[cfg_attr(not(has_shared), ignore = "needs ../shared")]
fn missing_release_weights_are_fetched_verified_converted_and_cached() {
    let release = shared("weights/yolov5n.pt");
    let (scratch, server) = (Scratch::new(), Server::of_file(std::fs::read(release).unwrap()));
    scratch.write("cache/weights/yolov5n.pt", "damaged");
    scratch.write("cache/weights/yolov5n.pt.part", "the start of another file");
    let first = server.run(&scratch, &["convert", "yolov5n.mpk", "a.mpk"]).succeeded();
    assert!(first.stderr.contains("Ultralytics' work and carries their licence"), "{}", first.stderr);
    assert!(scratch.path("cache/weights/yolov5n.mpk").is_file());
    server.run(&scratch, &["convert", "yolov5n.pt", "b.mpk"]).succeeded();
    server.run(&scratch, &["download", "yolov5n"]).succeeded();
    assert_eq!(server.seen(Request::range), [Some(25), None]);
}

#[test]
fn coco_comes_only_when_asked_for_and_only_what_is_lacking() {
    let server = Server::new(|request| {
        let files: &[_] = match request.target() {
            "/files/val2017.zip" => &[("val2017/2.jpg", "")],
            "/files/train2017.zip" => &[("train2017/1.jpg", "")],
            _ => {
                &["coco/labels/train2017/1.txt", "coco/labels/val2017/2.txt", "coco/train2017.txt", "coco/val2017.txt"]
                    .map(|name| (name, "theirs"))
            }
        };
        request.answer_with(&zip_with(files, |_| ()))
    });
    let scratch = Scratch::new();
    let train = ["--data", "coco.yaml", "--weights", "", "--cfg", "tiny.yaml", "--device", "cpu"];
    server.run(&scratch, &train).failed(2, &["`yolotrain download coco` fetches it (20.20 GB)"]);
    assert!(server.targets().is_empty());

    scratch.write("cache/datasets/coco/val2017.txt", "mine");
    std::fs::create_dir_all(scratch.path("cache/datasets/coco/images/val2017")).unwrap();
    server.run(&scratch, &["download", "coco-val"]).succeeded();
    assert_eq!(server.targets(), ["/files/coco2017labels.zip", "/files/val2017.zip"]);
    server.run(&scratch, &["download", "coco"]).succeeded();
    assert_eq!(server.targets()[2..], ["/files/train2017.zip"]);
    assert_eq!(unpacked(&scratch)[..2], ["coco/images/train2017/1.jpg", "coco/images/val2017/2.jpg"]);
    assert_eq!(scratch.read("cache/datasets/coco/val2017.txt"), "mine");
}

#[test]
fn a_proxy_carries_the_download_unless_the_host_is_exempt() {
    for (exempt, tunnels) in [("elsewhere.test", 1), ("127.0.0.1", 0)] {
        let (scratch, server) = (Scratch::new(), Server::of_file(coco128()));
        let host = server.host.clone();
        let proxy = Server::listen(move |_, mut client| {
            let mut origin = TcpStream::connect(&host).unwrap();
            client.write_all(b"HTTP/1.1 200 Tunnel\r\n\r\n").unwrap();
            let (mut from, mut to) = (client.try_clone().unwrap(), origin.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            let _ = std::io::copy(&mut origin, &mut client).and_then(|_| client.shutdown(Shutdown::Write));
        });
        let mut command = server.command(&scratch, &["download", "coco128"]);
        Outcome::of(command.env("HTTP_PROXY", &proxy.host).env("NO_PROXY", exempt)).succeeded();
        assert_whole(&scratch);
        assert_eq!(proxy.targets(), vec![server.host.clone(); tunnels]);
    }
}

#[test]
fn an_unknown_name_or_a_mirror_that_is_no_address_is_refused_at_once() {
    let (scratch, server) = (Scratch::new(), Server::of_file(coco128()));
    server.run(&scratch, &["download", "coco128", "voc"]).failed(2, &["no `voc`", "coco128, coco, coco-val, yolov5n"]);
    server.run(&scratch, &["download", "coco128", "--mirror", "/srv/files"]).failed(2, &["not a web address"]);
    assert!(server.targets().is_empty());
}

#[test]
fn weights_without_a_known_hash_say_so_and_must_be_an_archive() {
    let scratch = Scratch::new();
    Server::of_file(b"<html>".to_vec()).run(&scratch, &["download", "yolov5nu"]).failed(1, &["not a zip file"]);
    assert!(!scratch.path("cache/weights/yolov5nu.pt").exists());
    let server = Server::of_file(zip_with(&[("archive/data.pkl", "")], |_| ()));
    let said = server.run(&scratch, &["download", "yolov5nu.pt", "yolov7_training"]).succeeded().stderr;
    for part in ["no SHA-256 is known for yolov5nu.pt", "(AGPL-3.0)", "the YOLOv7 authors' work"] {
        assert!(said.contains(part), "no {part:?} in:\n{said}");
    }
    server.run(&scratch, &["download", "yolo11n"]).failed(1, &["should be 0ebbc80d"]);
    assert_eq!(server.targets(), ["/files/yolov5nu.pt", "/files/yolov7_training.pt", "/files/yolo11n.pt"]);
}
