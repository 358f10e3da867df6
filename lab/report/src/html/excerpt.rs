//! Quotes blocks of a program, in any language that is indented.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use maud::{Markup, html};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Excerpt {
    pub file: String,
    /// How the first line of each block begins, in the file's order.
    blocks: Vec<String>,
}

fn is_comment(line: &str) -> bool {
    ["//", "# "].iter().any(|it| line.trim().starts_with(it))
}

/// The block that begins at `first`: with the comment above it, what is indented under it, and the
/// bracket that closes it.
fn block<'a>(lines: &'a [&'a str], first: usize) -> &'a [&'a str] {
    let depth = |line: &str| line.len() - line.trim_start().len();
    let is_inside = |line: &&&str| {
        let is_closing = line.trim().starts_with(['}', ')']) && depth(line) == depth(lines[first]);
        line.is_empty() || depth(line) > depth(lines[first]) || is_closing
    };
    let comments = lines[..first].iter().rev().take_while(|it| is_comment(it));
    let inside = lines[first + 1..].iter().take_while(is_inside);
    &lines[first - comments.count()..=first + inside.count()]
}

impl Excerpt {
    /// Lines that hold one of `marks` stand out.
    pub(super) fn quote(&self, root: &Path, marks: &[String]) -> Result<Markup> {
        let file = &self.file;
        let source = std::fs::read_to_string(root.join(file));
        let source = source.with_context(|| format!("cannot read {file}"))?;
        let (lines, mut from, mut blocks) = (Vec::from_iter(source.lines()), 0, Vec::new());
        for start in &self.blocks {
            let first = (from..lines.len()).find(|&it| lines[it].trim().starts_with(start));
            from = first.with_context(|| format!("no line of {file} begins with {start:?}"))?;
            let text = textwrap::dedent(&block(&lines, from).join("\n"));
            blocks.push(text.trim_end().to_owned());
        }
        let text = blocks.join("\n⋮\n");
        let is_marked = |line: &str| !is_comment(line) && marks.iter().any(|it| line.contains(it));
        ensure!(
            text.lines().any(is_marked),
            "no line quoted from {file} has one of {marks:?}"
        );
        Ok(html! {
            figcaption { code { (file) } }
            pre tabindex="0" {
                @for line in text.lines() {
                    @if is_marked(line) { mark { (line) "\n" } }
                    @else { span.comment[is_comment(line)] { (line) "\n" } }
                }
            }
        })
    }
}
