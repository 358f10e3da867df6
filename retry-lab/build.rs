//! Builds every file of `scenarios/` into the binary, so that adding one needs no code.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../scenarios");
    println!("cargo::rerun-if-changed=../scenarios");
    let mut list = String::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if let Some(name) = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_suffix(".toml"))
        {
            writeln!(list, "({name:?}, {:?}),", fs::read_to_string(&path)?)?;
        }
    }
    Ok(fs::write(
        Path::new(&env::var("OUT_DIR")?).join("scenarios.rs"),
        format!("&[{list}]"),
    )?)
}
