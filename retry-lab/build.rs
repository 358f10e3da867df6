//! Builds every scenario, trial and part of the comparison into the binary, so that adding one needs no code.

use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for (folder, list) in [
        ("../scenarios", "scenarios.rs"),
        ("../lab/check/trials", "trials.rs"),
        ("../comparison/ways", "ways.rs"),
        ("../comparison/faults", "faults.rs"),
    ] {
        println!("cargo::rerun-if-changed={folder}");
        let mut files = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".toml") {
                files.push((name.to_owned(), fs::read_to_string(entry.path())?));
            }
        }
        files.sort();
        let list = Path::new(&env::var("OUT_DIR")?).join(list);
        fs::write(list, format!("&{files:?}"))?;
    }
    Ok(())
}
