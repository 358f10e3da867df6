//! Builds `docs/*.md` into the binary, so that the page can link to a lesson with no internet.

use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../docs");
    let mut pages = Vec::new();
    for entry in fs::read_dir("../docs")? {
        let name = entry?.file_name().display().to_string();
        if name.ends_with(".md") {
            let text = fs::read_to_string(format!("../docs/{name}"))?;
            pages.push((name, text));
        }
    }
    pages.sort();
    let list = Path::new(&env::var("OUT_DIR")?).join("docs.rs");
    Ok(fs::write(list, format!("&{pages:?}"))?)
}
