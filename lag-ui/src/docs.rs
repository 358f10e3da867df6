//! The manual, served by the page itself.

use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// Each file's path in the repository, and its bytes. See `build.rs`.
const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/docs.rs"));

pub(crate) enum Document {
    Page(Markup),
    Picture(&'static str, &'static [u8]),
}

/// A file or a folder, by its path in the repository.
pub(crate) fn open(path: &str) -> Option<Document> {
    let path = path.trim_end_matches('/');
    let body = match (file(path), path.rsplit('.').next()) {
        (Some(bytes), Some("png")) => return Some(Document::Picture("image/png", bytes)),
        (Some(bytes), Some("svg")) => return Some(Document::Picture("image/svg+xml", bytes)),
        (Some(bytes), Some("md")) => markdown(path, &String::from_utf8_lossy(bytes)),
        (Some(bytes), _) => {
            html! { h1 { code { (path) } } pre { code { (String::from_utf8_lossy(bytes)) } } }
        }
        (None, _) => folder(path)?,
    };
    Some(Document::Page(html! { main.doc { (body) } }))
}

/// For an address that is wrong, or was that of a page which has moved.
pub(crate) fn not_found(address: &str) -> Markup {
    html! {
        main.doc {
            h1 { "Not found" }
            p { "There is nothing at " code { (address) } ". The manual has these pages:" }
            (contents("docs"))
        }
    }
}

fn file(path: &str) -> Option<&'static [u8]> {
    let found = FILES.iter().find(|(known, _)| *known == path);
    found.map(|&(_, bytes)| bytes)
}

fn files_in(folder: &str) -> impl Iterator<Item = (&'static str, &'static [u8])> {
    (FILES.iter().copied()).filter(move |(path, _)| folder_of(path) == folder)
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

fn folder(path: &str) -> Option<Markup> {
    files_in(path).next()?;
    let readme = format!("{path}/README.md");
    Some(html! {
        @if let Some(bytes) = file(&readme) { (markdown(&readme, &String::from_utf8_lossy(bytes))) }
        @else if path == "docs" { h1 { "The manual" } }
        @else { h1 { code { (path) } } }
        (contents(path))
    })
}

fn contents(folder: &str) -> Markup {
    html! {
        ul {
            @for (path, bytes) in files_in(folder).filter(|(path, _)| !path.ends_with("/README.md")) {
                @let text = String::from_utf8_lossy(bytes);
                @let title = text.lines().next().and_then(|line| line.strip_prefix("# ")).filter(|_| path.ends_with(".md"));
                li { a href=(url(path)) { (title.unwrap_or(path).replace('`', "")) } }
            }
        }
    }
}

fn url(path: &str) -> String {
    match path.split('/').next() {
        Some("docs") => format!("/{path}"),
        _ => format!("/source/{path}"),
    }
}

/// Where a link in the file `from` leads on this server, if its target is served.
fn resolve(from: &str, link: &str) -> Option<String> {
    if link.starts_with('#') || link.contains("://") {
        return Some(link.to_owned());
    }
    let (target, fragment) = link.split_at(link.find('#').unwrap_or(link.len()));
    let mut parts = Vec::new();
    for part in folder_of(from).split('/').chain(target.split('/')) {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop()?,
            part => parts.push(part),
        }
    }
    let path = parts.join("/");
    (file(&path).is_some() || files_in(&path).next().is_some()).then(|| url(&path) + fragment)
}

fn markdown(path: &str, text: &str) -> Markup {
    let mut events: Vec<Event<'_>> = Parser::new_ext(text, Options::ENABLE_TABLES).collect();
    for index in 0..events.len() {
        if let [Event::Start(Tag::Heading { id, .. }), rest @ ..] = &mut events[index..] {
            *id = Some(anchor(rest).into());
        }
    }
    // A link to what is not served stays as its text.
    let mut open_links = Vec::new();
    events.retain_mut(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            let is_served = resolve(path, dest_url)
                .map(|url| *dest_url = url.into())
                .is_some();
            open_links.push(is_served);
            is_served
        }
        Event::End(TagEnd::Link | TagEnd::Image) => open_links.pop() == Some(true),
        _ => true,
    });
    let mut body = String::new();
    pulldown_cmark::html::push_html(&mut body, events.into_iter());
    // The content security policy allows no style attribute. In a text, `<` is escaped.
    for cell in ["<th", "<td"] {
        body = body.replace(
            &format!("{cell} style=\"text-align: "),
            &format!("{cell} class=\""),
        );
    }
    PreEscaped(body)
}

/// The id that GitHub gives the heading which `events` begin with.
fn anchor(events: &[Event<'_>]) -> String {
    let heading = events
        .iter()
        .take_while(|event| !matches!(event, Event::End(TagEnd::Heading(_))));
    let text: String = heading
        .filter_map(|event| match event {
            Event::Text(text) | Event::Code(text) => Some(text.to_lowercase()),
            _ => None,
        })
        .collect();
    text.trim().replace(' ', "-").replace(
        |character: char| !character.is_alphanumeric() && !"-_".contains(character),
        "",
    )
}

#[cfg(test)]
mod tests {
    use lessons::LESSONS;

    use super::*;

    fn page(path: &str) -> String {
        match open(path) {
            Some(Document::Page(markup)) => markup.into_string(),
            _ => panic!("{path} is no page"),
        }
    }

    #[test]
    fn each_lesson_has_its_section_and_a_link_to_its_source() {
        let lessons = page("docs/lessons.md");
        for anchor in LESSONS.iter().map(|lesson| lesson.anchor()) {
            let source = format!("consumer-{anchor}/src/lib.rs");
            assert!(lessons.contains(&format!("id=\"{anchor}\"")), "{anchor}");
            assert!(
                lessons.contains(&format!("href=\"/source/{source}\"")),
                "{anchor}"
            );
            assert!(page(&source).contains("fn main()"));
        }
        assert!(open("docs/../Cargo.toml").is_none());
    }

    #[test]
    fn a_column_is_aligned_without_a_style_attribute() {
        let html = markdown("docs/page.md", "| a | b |\n|--:|:-:|\n| 1 | 2 |").into_string();
        assert!(html.contains("<th class=\"right\">a") && html.contains("<td class=\"center\">2"));
        assert!(!html.contains("style="), "{html}");
    }

    #[test]
    fn every_file_of_the_manual_is_listed_and_served() {
        let contents = page("docs/");
        for entry in std::fs::read_dir("../docs").unwrap().map(Result::unwrap) {
            let path = format!("docs/{}", entry.file_name().display());
            assert!(open(&path).is_some(), "{path}");
            assert!(
                entry.path().is_dir() || contents.contains(&format!("href=\"/{path}\"")),
                "{path}"
            );
        }
        assert!(page("docs/page.md").contains("<img src=\"/docs/images/page.png\""));
        assert!(matches!(
            open("docs/images/page.png"),
            Some(Document::Picture(..))
        ));
    }
}
