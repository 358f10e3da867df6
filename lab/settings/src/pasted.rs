//! What comes along when a TOML file is copied from a web page or a chat, and may not show.

use std::ops::Range;

/// The number and the text of the line that holds the byte `at`.
pub fn line_at(text: &str, at: usize) -> (usize, &str) {
    let index = text.bytes().take(at).filter(|&byte| byte == b'\n').count();
    (index + 1, text.lines().nth(index).unwrap_or_default())
}

/// A sentence to add to the error for `span`, if pasting has caused that.
pub fn hint(text: &str, span: Range<usize>) -> Option<String> {
    hint_in(line_at(text, span.start).1).or_else(|| hint_in(text.get(span)?))
}

fn hint_in(text: &str) -> Option<String> {
    if ["```", "~~~"].iter().any(|it| text.trim().starts_with(it)) {
        return Some(". This is a Markdown code fence: delete both of its lines".to_owned());
    }
    let name_of = |character: char| match character {
        '\u{a0}' | '\u{2007}' | '\u{202f}' => Some("a no-break space: type a plain one"),
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => {
            Some("an invisible character: delete it")
        }
        _ if character.is_whitespace() && !character.is_ascii() => {
            Some("a typographic space: type a plain one")
        }
        _ => None,
    };
    if let Some((character, name)) = text.chars().find_map(|it| Some((it, name_of(it)?))) {
        let code = u32::from(character);
        return Some(format!(". Pasted text has brought U+{code:04X}, {name}"));
    }
    let mut values = text.split('=').skip(1).map(str::trim_start);
    (values.any(|value| value.starts_with(['“', '”', '„', '‘', '’'])))
        .then(|| ". Pasted text has brought curly quotes: type straight ones".to_owned())
}
