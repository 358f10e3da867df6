//! The manual, served by the page itself.

use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// Each file's name and text.
const DOCS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/docs.rs"));

fn source(name: &str) -> Option<&'static str> {
    DOCS.iter()
        .find(|(known, _)| *known == name)
        .map(|(_, text)| *text)
}

pub(crate) fn render(name: &str) -> Option<Markup> {
    let mut events: Vec<Event<'_>> =
        Parser::new_ext(source(name)?, Options::ENABLE_TABLES).collect();
    for index in 0..events.len() {
        if let [Event::Start(Tag::Heading { id, .. }), rest @ ..] = &mut events[index..] {
            *id = Some(anchor(rest).into());
        }
    }
    // Source files and pictures are not served, so a link to one stays as its text.
    let mut link_is_served = true;
    events.retain(|event| match event {
        Event::Start(Tag::Link { dest_url, .. }) => {
            let file = dest_url.split('#').next().unwrap_or_default();
            link_is_served = file.is_empty() || file.starts_with("http") || source(file).is_some();
            link_is_served
        }
        Event::End(TagEnd::Link) => link_is_served,
        _ => true,
    });
    let mut in_image = false;
    events.retain(|event| match event {
        Event::Start(Tag::Image { .. }) | Event::End(TagEnd::Image) => {
            in_image = !in_image;
            false
        }
        _ => !in_image,
    });
    let mut body = String::new();
    pulldown_cmark::html::push_html(&mut body, events.into_iter());
    Some(html! { main.doc { (PreEscaped(body)) } })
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
    use super::*;
    use crate::lessons::LESSONS;

    #[test]
    fn everything_that_the_page_links_to_is_served() {
        let lessons = render("lessons.md").unwrap().into_string();
        for lesson in LESSONS {
            assert!(
                lessons.contains(&format!("id=\"{}\"", lesson.anchor())),
                "{lesson:?}"
            );
        }
        assert!(render("eviction-loop.md").is_some() && render("../Cargo.toml").is_none());
        let help = render("page.md").unwrap().into_string();
        assert!(help.contains("href=\"http.md\"") && !help.contains("<img"));
    }
}
