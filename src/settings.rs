//! The `CAULK_*` environment variables, read once.

use std::env;
use std::path::PathBuf;

use once_cell::sync::Lazy;

use crate::message::say;

#[derive(Debug)]
pub struct Settings {
    /// `CAULK_DIR`: the report folder.
    pub report_folder: PathBuf,
    /// `CAULK_SITES`: whether stacks are captured.
    pub sites: bool,
    /// `CAULK_ALIAS`: whether a page may stay mapped at several addresses.
    pub alias: bool,
}

pub fn settings() -> &'static Settings {
    static SETTINGS: Lazy<Settings> = Lazy::new(|| Settings {
        report_folder: env::var_os("CAULK_DIR")
            .filter(|dir| !dir.is_empty())
            .unwrap_or("caulk-reports".into())
            .into(),
        sites: switch("CAULK_SITES", true),
        alias: switch("CAULK_ALIAS", true),
    });
    &SETTINGS
}

fn switch(name: &str, default: bool) -> bool {
    let value = env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" => default,
        "1" | "true" | "on" | "yes" => true,
        "0" | "false" | "off" | "no" => false,
        _ => {
            say(format_args!(
                "{name}={value:?} is not a switch; set it to 1 or 0. Using {}.",
                u8::from(default)
            ));
            default
        }
    }
}
