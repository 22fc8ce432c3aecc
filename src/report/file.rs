//! The one writer of a process's report file.
//!
//! The file is opened for each record and takes it in one write. So nothing waits in a buffer for
//! SIGKILL to lose, and a forked child writes to a file of its own.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fold::fold;
use super::identity::{self, Identity, Membership, identity, mode, now, set_membership};
use super::recent;
use super::record::{FORMAT, Rest, SignalRecord, Source, Stamp};
use super::text::{Amount, printable};
use crate::process::stderr::say;
use crate::process::{files, termination};
use crate::settings::settings;

/// Appends a record, with the fields that every record has. The first failure and the first fold are said.
///
/// It is on a healthy disk when this returns. Only a window's record, which comes within a step, is not
/// waited for beyond a moment.
pub fn append(record: &impl Serialize) {
    append_quietly(record).into_iter().for_each(say);
}

/// As [`append`], but returns what there is to say. Python says it without breaking a progress bar.
pub fn append_quietly(record: &impl Serialize) -> Option<String> {
    let Ok(Value::Object(fields)) = serde_json::to_value(record) else {
        return Some("a record must be a JSON object".into());
    };
    let source = fields.get("epoch_source").and_then(|source| Source::deserialize(source).ok());
    let is_in_step = source.is_some_and(Source::ends_a_window);
    let identity = identity();
    let record = Arc::new(stamped(fields, &identity));
    let line = as_line(&record);
    recent::note(record);
    let limit = settings().file_limit.saturating_sub(leave_last_words(&identity));
    let (path, patience) = (identity.path?, (!is_in_step).then_some(files::PATIENCE));
    let (bytes, same_path) = (line.len(), path.clone());
    files::write(bytes, patience, move || notice(append_line(&path, &line, limit), &path))
        .unwrap_or_else(|error| notice(Err(error), &same_path))
}

/// For a process that has begun to work: has the record ready that SIGTERM would write.
pub fn expect_termination() {
    let identity = identity();
    leave_last_words(&identity);
    if let Some(path) = identity.path {
        files::QUEUE.push(0, move || make_folder_of(&path));
        files::QUEUE.linger();
    }
}

/// Returns the room that they need in the file.
fn leave_last_words(identity: &Identity) -> u64 {
    let Some(path) = &identity.path else { return 0 };
    let findings = recent::epochs().last().and_then(|record| record.get("findings").cloned());
    let record = SignalRecord { signal: "SIGTERM", findings: findings.unwrap_or(json!([])) };
    let Value::Object(fields) = json!(record) else { return 0 };
    let mut fields = stamped(fields, identity);
    fields.remove("time");
    let mut opening = as_line(&fields);
    opening.truncate(opening.len() - "}\n".len());
    opening.extend(b",\"time\":");
    termination::leave(path, opening, "}\n") as u64
}

/// Makes the report folder, if that is where this file goes, and has git ignore it. Call it from the queue.
///
/// A folder that is there already may be the user's, and is left as it is. The write that follows tells of errors.
pub fn make_folder_of(file: &Path) {
    let Some(folder) = identity::folder().filter(|&folder| file.parent() == Some(folder)) else { return };
    if files::make_folders_above(folder).and_then(|()| fs::create_dir(folder)).is_ok() {
        // Only those who can commit from the folder above need to read it.
        // SAFETY: it has no preconditions.
        let is_own =
            |above: fs::Metadata| above.uid() == unsafe { libc::geteuid() } && above.mode() & 0o022 == 0;
        let mode = if fs::metadata(folder.join("..")).is_ok_and(is_own) { 0o600 } else { 0o666 };
        let ignore = File::options().write(true).create_new(true).mode(mode).open(folder.join(".gitignore"));
        let _ = ignore.and_then(|mut file| file.write_all(b"*\n"));
    }
}

/// Gives the process another run or rank. What it has written already moves with it.
pub fn join(membership: Membership) {
    let before = identity();
    set_membership(membership);
    let after = identity();
    if let Some(old) = before.path.filter(|_| (&before.run, before.rank) != (&after.run, after.rank)) {
        leave_last_words(&after);
        // Most often there is no file yet. If it cannot be moved, it is still a true report as it is.
        files::QUEUE.push(0, move || _ = relabel(&old, &after));
        files::QUEUE.linger();
    }
}

fn notice(outcome: io::Result<Room>, path: &Path) -> Option<String> {
    static HAS_FOLDED: AtomicBool = AtomicBool::new(false);
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    let is_first = |told: &AtomicBool| !told.swap(true, Ordering::Relaxed);
    let path = || printable(&path.to_string_lossy());
    match outcome {
        Ok(Room::Found) => None,
        Ok(Room::Made) => (is_first(&HAS_FOLDED) && !settings().only_news).then(|| {
            format!(
                "{} has reached {} (CAULK_FILE_LIMIT). From now on its older records are folded together; \
                 the newest stay whole.",
                path(),
                Amount(settings().file_limit)
            )
        }),
        Err(error) => is_first(&HAS_FAILED).then(|| {
            format!(
                "cannot write {}: {error}. The job goes on; set CAULK_DIR to a writable folder, or off.",
                path()
            )
        }),
    }
}

pub fn stamped(mut fields: Rest, identity: &Identity) -> Rest {
    let &Identity { ref run, host, rank, pid, .. } = identity;
    let stamp = Stamp { format: FORMAT, run, host, rank, pid, mode: mode(), time: now() };
    for (name, value) in json!(stamp).as_object().into_iter().flatten() {
        fields.entry(name).or_insert_with(|| value.clone());
    }
    fields
}

fn as_line(fields: &Rest) -> Vec<u8> {
    let mut line = serde_json::to_vec(fields).expect("the keys are strings");
    line.push(b'\n');
    line
}

#[derive(Debug, PartialEq)]
enum Room {
    Found,
    Made,
}

fn append_line(path: &Path, line: &[u8], limit: u64) -> io::Result<Room> {
    make_folder_of(path);
    let file = files::open(path, File::options().append(true).create(true))?;
    let (length, added) = (file.metadata()?.len(), line.len() as u64);
    if length > 0 && length + added > limit {
        // Half is left free, so that folding is rare.
        let room = (limit / 2).min(limit.saturating_sub(added));
        replace(path, |new| fold(path, room, new).and_then(|()| new.write_all(line)))?;
        return Ok(Room::Made);
    }
    files::append(&file, line).map(|()| Room::Found)
}

fn relabel(old: &Path, identity: &Identity) -> io::Result<()> {
    fs::metadata(old)?;
    replace(old, |new| {
        for line in BufReader::new(File::open(old)?).split(b'\n') {
            let mut fields: Map<String, Value> = serde_json::from_slice(&line?)?;
            fields.extend([("run".into(), json!(identity.run)), ("rank".into(), json!(identity.rank))]);
            writeln!(new, "{}", Value::Object(fields))?;
        }
        Ok(())
    })?;
    identity.path.as_ref().map_or(Ok(()), |new| fs::rename(old, new))
}

fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> io::Result<()> {
    files::replace(path, |new| {
        let mut new = BufWriter::new(new);
        write(&mut new)?;
        // Or the loss of the machine could leave the new name on no data.
        new.into_inner().map_err(io::IntoInnerError::into_error)?.sync_data()
    })
}

#[cfg(test)]
mod tests {
    use std::{env, process};

    use super::*;

    /// Appends the records under a limit, checking it after each, and returns what the file then has.
    fn kept(name: &str, limit: u64, records: impl Iterator<Item = Value>) -> Vec<Value> {
        let path = env::temp_dir().join(format!("caulk-{}-{name}.jsonl", process::id()));
        for record in records {
            append_line(&path, format!("{record}\n").as_bytes(), limit).unwrap();
            assert!(fs::metadata(&path).unwrap().len() <= limit);
        }
        let text = fs::read_to_string(&path).unwrap();
        fs::remove_file(&path).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn weight(record: &Value) -> u64 {
        1 + record["folded"].as_u64().unwrap_or(0)
    }

    fn epoch(number: u64) -> Value {
        let peak = if number == 777 { 5000 } else { 100 + number % 7 };
        let usage = json!({"cuda:0": {"live": number, "peak": peak, "peak_sites": [{"line": number}]}});
        json!({"kind": "epoch", "epoch": number, "epoch_source": "explicit", "usage": usage})
    }

    #[test]
    fn a_long_job_keeps_its_start_its_end_its_peak_and_an_even_sample() {
        let records = kept("long", 32_768, (0..8000).map(epoch));
        assert_eq!(records[0], epoch(0));
        assert_eq!(records[records.len() - 50..], (7950..8000).map(epoch).collect::<Vec<_>>());
        for pair in records.windows(2) {
            let gap = pair[1]["epoch"].as_u64().unwrap() - pair[0]["epoch"].as_u64().unwrap();
            assert_eq!(gap, weight(&pair[1]));
            assert!(gap <= 512);
        }
        let usage = |record: &Value| record["usage"]["cuda:0"].clone();
        let highest = records.iter().max_by_key(|record| usage(record)["peak"].as_u64()).unwrap();
        let expected = json!({"live": highest["epoch"], "peak": 5000, "peak_sites": [{"line": 777}]});
        assert_eq!(usage(highest), expected);
    }

    #[test]
    fn the_highest_profile_survives() {
        let profile = |number: u64| json!({"usage": {"host": {"peak": 9000 - number.abs_diff(1220)}}});
        let record =
            |number| json!({"kind": "epoch", "profile": (number % 20 == 0).then(|| profile(number))});
        let records = kept("profiles", 32_768, (0..4000).map(record));
        assert!(records.iter().any(|record| record["profile"] == profile(1220)));
    }

    #[test]
    fn a_flood_of_one_kind_does_not_wash_out_the_others() {
        let record = |number: u64| match number % 1000 {
            0 => epoch(number / 1000),
            1 => json!({"kind": "warning", "used": number}),
            _ => json!({"kind": "oom", "text": "x".repeat(200)}),
        };
        let records = kept("flood", 32_768, (0..5000).map(record));
        let of_kind = |kind| records.iter().filter(move |record| record["kind"] == kind);
        assert_eq!((of_kind("epoch").count(), of_kind("warning").count()), (5, 5));
        assert_eq!(of_kind("oom").map(weight).sum::<u64>(), 4990);
    }

    #[test]
    fn the_limit_holds_for_records_of_any_size() {
        let mut random = fastrand::Rng::with_seed(1);
        let record = |number| {
            let (kind, longest) = (random.choice(["epoch", "oom", "warning"]), 1 << random.u32(4..15));
            json!({"kind": kind, "epoch": number, "text": "x".repeat(random.usize(..longest))})
        };
        let records = kept("ragged", 32_768, (0..600).map(record));
        assert!(records.is_sorted_by_key(|record| record["epoch"].as_u64()));
        assert_eq!(records.last().unwrap()["epoch"], 599);
    }
}
