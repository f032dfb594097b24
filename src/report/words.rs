//! Numbers, names and commands as text for people.

/// Replaces control characters, which in a class or file name could move the cursor or reorder a line.
pub fn printable(text: &str) -> String {
    let hidden = |c: char| c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if hidden(c) { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// `yolotrain` and these arguments, quoted for this system's shell: PowerShell on Windows, else a POSIX shell.
pub fn command_line(args: &[impl AsRef<str>]) -> String {
    let quoted = args.iter().map(|arg| quote(arg.as_ref(), cfg!(windows)));
    std::iter::once("yolotrain".to_owned()).chain(quoted).collect::<Vec<_>>().join(" ")
}

fn quote(arg: &str, windows: bool) -> String {
    let plain = |c: char| c.is_alphanumeric() || "-_./:=+".contains(c) || (windows && c == '\\');
    if !arg.is_empty() && arg.chars().all(plain) {
        arg.to_owned()
    } else if !windows {
        format!("'{}'", arg.replace('\'', r"'\''"))
    } else if !arg.contains(['$', '`', '"', '%', '!', '“', '”', '„']) && !arg.ends_with('\\') {
        // Double quotes also work in cmd.exe.
        format!("\"{arg}\"")
    } else {
        // PowerShell takes typographic apostrophes for quotes too.
        let twice = |c: char| std::iter::repeat_n(c, if "'‘’‚‛".contains(c) { 2 } else { 1 });
        format!("'{}'", arg.chars().flat_map(twice).collect::<String>())
    }
}

/// `1 class`, `2 classes`, `0 false alarms`.
pub fn counted(count: usize, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        _ if noun.ends_with(['s', 'x']) => format!("{count} {noun}es"),
        _ => format!("{count} {noun}s"),
    }
}

/// The first few of a list that may be long, and how many more there are.
pub fn some_of(items: impl ExactSizeIterator<Item = impl std::fmt::Display>) -> String {
    const SHOWN: usize = 10;
    let more = items.len().saturating_sub(SHOWN);
    let shown = items.take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

/// `45s`, `12m05s`, `3h20m` or `2d04h`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86400, s / 3600 % 24),
    }
}

pub fn memory(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

pub fn speed(images: usize, seconds: f64) -> String {
    let rate = images as f64 / seconds.max(1e-9);
    format!("{rate:.*} img/s", usize::from(rate < 100.0))
}

/// C's `%.{digits}g`.
pub fn significant(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.*e}", digits - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.to_lowercase();
    };
    let trim = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.to_owned()
    };
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent if (-4..digits as i32).contains(&exponent) => {
            trim(&format!("{value:.*}", (digits as i32 - 1 - exponent) as usize))
        }
        exponent => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_significant_digits_read_as_in_c() {
        let cases = [
            (0.0, "0"),
            (0.01, "0.01"),
            (0.123456, "0.12346"),
            (0.000123456, "0.00012346"),
            (0.0000123456, "1.2346e-05"),
            (0.0000999999, "0.0001"),
            (100.0, "100"),
            (99999.5, "1e+05"),
            (-2.5, "-2.5"),
            (f64::NAN, "nan"),
            (f64::INFINITY, "inf"),
        ];
        for (value, text) in cases {
            assert_eq!(significant(value, 5), text);
        }
    }

    #[test]
    fn nouns_agree_with_their_counts_and_long_lists_are_cut() {
        assert_eq!([counted(1, "class"), counted(0, "box"), counted(2, "image")], ["1 class", "0 boxes", "2 images"]);
        assert_eq!([some_of(0..2), some_of(0..12)], ["0, 1", "0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 2 more"]);
    }

    #[test]
    fn durations_show_two_units() {
        assert_eq!([59.4, 59.6, 12_000.0, 187_200.0].map(duration), ["59s", "1m00s", "3h20m", "2d04h"]);
    }

    #[test]
    fn windows_arguments_are_quoted_so_that_nothing_expands() {
        let quoted = [r"C:\data\a.yaml", r"C:\my data\a.yaml", "it's $HOME", "0,1"].map(|arg| quote(arg, true));
        assert_eq!(quoted, [r"C:\data\a.yaml", r#""C:\my data\a.yaml""#, "'it''s $HOME'", "\"0,1\""]);
    }

    #[cfg(unix)]
    #[test]
    fn a_shell_reads_a_printed_command_back_unchanged() {
        let args = ["--name", "it's $(echo no) `a` \"b\" *", "", "~", "猫 1;2"];
        let script = format!("yolotrain() {{ printf '%s\\n' \"$@\"; }}; {}", command_line(&args));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap().lines().collect::<Vec<_>>(), args);
    }
}
