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

/// Seconds since 1970 as `2025-01-31T23:59:59Z`.
pub fn timestamp(seconds: u64) -> String {
    let leap = |year: u64| year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
    let (mut year, mut month, mut day) = (1970, 1, seconds / 86400);
    while day >= 365 + u64::from(leap(year)) {
        day -= 365 + u64::from(leap(year));
        year += 1;
    }
    for length in [31, 28 + u64::from(leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30] {
        if day < length {
            break;
        }
        day -= length;
        month += 1;
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}Z", day + 1)
}
