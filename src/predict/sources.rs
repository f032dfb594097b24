//! What `--source` names: images and videos, given as files, folders, patterns or lists; or a live source.

use std::path::{Path, PathBuf};

use super::video::{Stream, is_video, require_ffmpeg};
use crate::data::is_image;
use crate::error::{Error, Result};
use crate::files::text::read_text;

/// Room for a few million paths.
const LIST_LIMIT: u64 = 256 << 20;

pub enum Source {
    Files(Vec<PathBuf>),
    Live(Stream),
    /// A path a line.
    StandardInput,
}

impl Source {
    /// Finds what would stop a run, before any work is done. A file or folder named like a camera is not one.
    pub fn of(arguments: &[PathBuf]) -> Result<Self> {
        match arguments {
            [only] if only.as_os_str() == "-" => return Ok(Self::StandardInput),
            [only] if !only.exists() => {
                if let Some(stream) = Stream::parse(&only.to_string_lossy()).transpose()? {
                    return require_ffmpeg(&stream).map(|()| Self::Live(stream));
                }
            }
            _ => {}
        }
        let files = find(arguments)?;
        files.iter().find(|file| is_video(file)).map_or(Ok(()), |file| require_ffmpeg(file.display()))?;
        Ok(Self::Files(files))
    }
}

/// The files of all `sources`, in their order. Each source must name at least one.
pub fn find(sources: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for source in sources {
        let is_list = source.is_file() && source.extension().is_some_and(|end| end.eq_ignore_ascii_case("txt"));
        files.extend(if is_list { listed(source)? } else { expand(source)? });
    }
    Ok(files)
}

fn is_media(path: &Path) -> bool {
    is_image(path) || is_video(path)
}

/// Such as the `._x.jpg` files that macOS leaves on shared disks, which are not images.
fn is_hidden(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

fn expand(source: &Path) -> Result<Vec<PathBuf>> {
    let refuse = |what: &str| Err(Error::input(format!("{}: {what}", source.display())));
    let text = source.to_string_lossy();
    let files = if source.is_file() && is_media(source) {
        vec![source.into()]
    } else if source.is_file() {
        return refuse("not a known kind of file; use JPEG, PNG, BMP, TIFF or WebP, a video, or a .txt list of them");
    } else if source.is_dir() {
        // Subfolders only count when the folder itself has nothing, so `--source .` does not pick up earlier runs.
        let direct = in_folder(source, 1)?;
        if direct.is_empty() { in_folder(source, usize::MAX)? } else { direct }
    } else if let Some(stream) = Stream::parse(&text) {
        return Err(Error::input(format!("{}: live video is read by `detect`, as its only --source", stream?)));
    } else if text.contains(['*', '?', '[']) {
        matching(&text)?
    } else {
        return refuse("no such file or folder; check the path");
    };
    if files.is_empty() { refuse("found no images or videos there; check the path") } else { Ok(files) }
}

fn in_folder(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let walk = walkdir::WalkDir::new(folder).max_depth(depth).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.file_name())) {
        match entry {
            Ok(entry) if is_media(entry.path()) && entry.path().is_file() => files.push(entry.into_path()),
            Ok(_) => {}
            Err(cause) if cause.depth() == 0 => return Err(Error::reading(folder, cause)),
            Err(cause) => tracing::warn!("{cause}; skipped"),
        }
    }
    Ok(files)
}

fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { case_sensitive: false, require_literal_leading_dot: true, ..Default::default() };
    let paths = glob::glob_with(pattern, options)
        .map_err(|cause| Error::input(format!("{pattern}: {}; write a pattern such as photos/**/*.jpg", cause.msg)))?;
    Ok(paths.flatten().filter(|path| is_media(path) && path.is_file()).collect())
}

/// A list has a path a line, which is looked for beside the list and then from the working folder.
fn listed(list: &Path) -> Result<Vec<PathBuf>> {
    let beside = list.parent().unwrap_or(Path::new(""));
    let mut files = Vec::new();
    for (line, number) in read_text(list, LIST_LIMIT)?.lines().zip(1..) {
        // Windows' "Copy as path" adds the quotes.
        let line = line.trim().trim_matches('"');
        let spellings = [line.to_owned(), line.replace('\\', "/")];
        let found = spellings.iter().flat_map(|path| [beside.join(path), path.into()]).find(|path| path.exists());
        if line.is_empty() || (found.is_none() && line.starts_with('#')) {
            continue;
        }
        let expanded = match found {
            Some(path) => expand(&path),
            None => expand(&beside.join(&spellings[1])).or_else(|_| expand(Path::new(&spellings[1]))),
        };
        files.extend(expanded.map_err(|error| Error::input(format!("{}:{number}: {error}", list.display())))?);
    }
    if files.is_empty() {
        return Err(Error::input(format!("{}: the list is empty; write one image path a line", list.display())));
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::predict::files::write_file;

    /// What `source` names among some empty files and a `list.txt`.
    fn found(source: &str, list: &[u8]) -> Result<String> {
        let root = tempfile::tempdir().unwrap();
        for name in ["a/2.JPG", "a/1.png", "a/._1.png", "a/clip.mp4", "a/notes.md", "a/sub/3.jpg", "b/c/[4].jpg"] {
            write_file(&root.path().join(name), b"").unwrap();
        }
        write_file(&root.path().join("list.txt"), list).unwrap();
        let files = find(&[root.path().join(source)])?;
        Ok(files.iter().map(|file| file.file_name().unwrap().to_str().unwrap()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn subfolders_count_only_when_the_folder_has_nothing_itself() {
        assert_eq!(found("a", b"").unwrap(), "1.png 2.JPG clip.mp4");
        assert_eq!(found("b", b"").unwrap(), "[4].jpg");
    }

    #[test]
    fn patterns_ignore_case_and_an_existing_name_is_never_a_pattern() {
        assert_eq!(found("a/**/*.jpg", b"").unwrap(), "2.JPG 3.jpg");
        assert_eq!(found("b/c/[4].jpg", b"").unwrap(), "[4].jpg");
    }

    #[test]
    fn lists_are_read_as_windows_saves_them() {
        let list = "\u{feff}\"a\\2.JPG\"\r\n\r\n# more\r\n./a/1.png \r\na/sub/*\r\n";
        assert_eq!(found("list.txt", list.as_bytes()).unwrap(), "2.JPG 1.png 3.jpg");
    }

    #[test]
    fn a_source_that_names_nothing_is_an_error_with_its_place() {
        let message = |source, list| found(source, list).unwrap_err().to_string();
        assert!(message("list.txt", b"a/1.png\ngone.jpg").contains("list.txt:2: gone.jpg: no such file"));
        assert!(message("list.txt", b"\n").contains("the list is empty"));
        assert!(message("a/*.bmp", b"").contains("found no images"));
        assert!(message("a/notes.md", b"").contains("not a known kind"));
    }
}
