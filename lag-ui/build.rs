//! Builds `docs/*.md` into the binary, so that the page can link to a lesson with no internet.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../docs");
    let mut names = Vec::new();
    for entry in fs::read_dir("../docs")? {
        names.extend(
            entry?
                .file_name()
                .into_string()
                .ok()
                .filter(|name| name.ends_with(".md")),
        );
    }
    names.sort();
    let mut list = String::new();
    for name in names {
        write!(
            list,
            r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/", {name:?}))),"#
        )?;
    }
    Ok(fs::write(
        Path::new(&env::var("OUT_DIR")?).join("docs.rs"),
        format!("&[{list}]"),
    )?)
}
