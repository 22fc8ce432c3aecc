//! What the library says to the user.

use std::fmt::Display;
use std::io::Write;

/// Prints `caulk: TEXT` on stderr in one write, so that the lines of several ranks do not mix.
pub fn say(text: impl Display) {
    // A closed stderr must not stop the job, and there is nowhere else to complain.
    let _ = std::io::stderr().write_all(format!("caulk: {text}\n").as_bytes());
}

/// Says a formatted line the first time that this call is reached.
#[macro_export]
macro_rules! say_once {
    ($($format:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::message::say(format_args!($($format)*));
        }
    }};
}
