//! The `CAULK_*` environment variables, read once.

use std::path::PathBuf;
use std::{env, io};

use once_cell::sync::Lazy;
use tracing::Level;

use crate::message::say;

#[derive(Debug)]
pub struct Settings {
    /// `CAULK_DIR`: the report folder.
    pub report_folder: PathBuf,
    /// `CAULK_SITES`: whether stacks are captured.
    pub sites: bool,
    /// `CAULK_ALIAS`: whether a page may stay mapped at several addresses.
    pub alias: bool,
    /// `CAULK_TRACE`: whether allocations are written to a trace file.
    pub trace: bool,
}

pub fn settings() -> &'static Settings {
    static SETTINGS: Lazy<Settings> = Lazy::new(|| {
        start_logging();
        Settings {
            report_folder: env::var_os("CAULK_DIR")
                .filter(|dir| !dir.is_empty())
                .unwrap_or("caulk-reports".into())
                .into(),
            sites: switch("CAULK_SITES", true),
            alias: switch("CAULK_ALIAS", true),
            trace: switch("CAULK_TRACE", false),
        }
    });
    &SETTINGS
}

/// `CAULK_LOG`: how much the library says on stderr about its own decisions.
fn start_logging() {
    let value = text_of("CAULK_LOG");
    let level = match value.trim().to_ascii_lowercase().as_str() {
        "debug" => Level::DEBUG,
        "info" => Level::INFO,
        word => match as_switch(word, false) {
            Some(true) => Level::INFO,
            Some(false) => return,
            None => {
                return say(format_args!("CAULK_LOG={value:?} is not a level; set it to info, debug or 0."));
            }
        },
    };
    let logger = tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr);
    // It fails only in a Rust program that has a subscriber of its own, which then gets the events.
    let _ = logger.try_init();
}

fn switch(name: &str, default: bool) -> bool {
    let value = text_of(name);
    as_switch(&value, default).unwrap_or_else(|| {
        say(format_args!("{name}={value:?} is not a switch; set it to 1 or 0. Using {}.", u8::from(default)));
        default
    })
}

fn as_switch(value: &str, if_empty: bool) -> Option<bool> {
    match value.trim().to_ascii_lowercase().as_str() {
        "" => Some(if_empty),
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn text_of(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_is_read_as_people_write_it() {
        let read = |value| as_switch(value, true);
        assert_eq!([" 1 ", "ON", "True", ""].map(read), [Some(true); 4]);
        assert_eq!(["0", "off\n", "No"].map(read), [Some(false); 3]);
        assert_eq!(["2", "enabled", "o n"].map(read), [None; 3]);
    }
}
