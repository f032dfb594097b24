//! The parts of an HTML page that needs no other file, no script and no network.

use base64::Engine;

use super::words;

pub fn page(title: &'static str, gist: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}: {gist}</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>{title}</h1>\n{body}</body>\n</html>\n",
        include_str!("report.css"),
    )
}

/// Users' text, made inert and kept from turning the direction of what surrounds it.
pub fn text(text: &str) -> String {
    let escaped = words::printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<bdi>{escaped}</bdi>")
}

/// Nothing, if the body is empty.
pub fn section(title: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<h2>{title}</h2>\n{body}\n") }
}

pub fn image(format: &str, bytes: &[u8], description: &'static str, class: &'static str) -> String {
    let data = base64::engine::general_purpose::STANDARD.encode(bytes);
    format!("<img class=\"{class}\" alt=\"{description}\" src=\"data:image/{format};base64,{data}\">")
}

pub fn table(heading: &str, rows: &str) -> String {
    format!("<div class=\"scroll\"><table>\n<tr>{heading}</tr>\n{rows}</table></div>")
}
