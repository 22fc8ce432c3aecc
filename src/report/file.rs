//! The one writer of a process's report file.
//!
//! The file is opened for each record and takes it in one write. So nothing waits in a buffer for
//! SIGKILL to lose, threads need no lock, and a forked child writes to a file of its own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::identity::{identity, mode, now};
use crate::say_once;

pub(super) const FORMAT: u32 = 1;

/// Appends a record, with the fields that every record has, and says whether that worked.
pub fn append(record: &impl Serialize) -> bool {
    let identity = identity();
    let written = match serde_json::to_value(record) {
        Ok(Value::Object(mut fields)) => {
            let stamp = [
                ("format", json!(FORMAT)),
                ("run", json!(identity.run)),
                ("host", json!(identity.host)),
                ("rank", json!(identity.rank)),
                ("pid", json!(identity.pid)),
                ("mode", json!(mode())),
                ("time", json!(now())),
            ];
            for (name, value) in stamp {
                fields.entry(name).or_insert(value);
            }
            append_line(&identity.path, &fields)
        }
        _ => Err(io::Error::other("a record must be a JSON object")),
    };
    if let Err(error) = &written {
        let path = identity.path.display();
        say_once!("cannot write {path}: {error}. The job goes on; set CAULK_DIR to a writable folder.");
    }
    written.is_ok()
}

fn append_line(path: &Path, fields: &Map<String, Value>) -> io::Result<()> {
    let mut line = serde_json::to_vec(fields)?;
    line.push(b'\n');
    let open = || File::options().append(true).create(true).open(path);
    let mut file =
        open().or_else(|_| path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| open()))?;
    let length = file.metadata()?.len();
    file.write_all(&line).inspect_err(|_| {
        // Half a line, left by a full disk, would spoil the next one too.
        let _ = file.set_len(length);
    })
}
