//! Which process of which run is writing.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::MaybeUninit;
use std::os::unix::process::parent_id;
use std::path::{self, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs, process};

use once_cell::race::OnceBox;
use serde::{Serialize, Serializer};

use crate::fork::ForkLock;
use crate::settings::settings;

#[derive(Clone, Debug, Serialize)]
pub struct Identity {
    pub run: &'static str,
    pub host: &'static str,
    pub rank: u32,
    pub pid: u32,
    /// The report file.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
}

/// What a forked child inherits.
struct Job {
    run: String,
    host: String,
    /// Absolute, so that a job which changes directory keeps its file.
    folder: PathBuf,
}

static MODE: ForkLock<Option<String>> = ForkLock::new();

pub fn set_mode(mode: String) {
    *MODE.lock() = Some(mode);
}

/// Until the Python package says otherwise, the library was loaded to place blocks.
pub fn mode() -> String {
    MODE.lock().as_deref().unwrap_or("pool").to_owned()
}

/// The rank is read each time, because `torch.multiprocessing.spawn` jobs set it after they start.
pub fn identity() -> Identity {
    static JOB: OnceBox<Job> = OnceBox::new();
    let Job { run, host, folder } = JOB.get_or_init(|| {
        let folder = &settings().report_folder;
        let folder = path::absolute(folder).unwrap_or_else(|_| folder.clone());
        Box::new(Job { run: name_run(), host: host_name(), folder })
    });
    let pid = process::id();
    let path = folder.join(format!("{}-{}-{pid}.jsonl", plain(run), plain(host)));
    Identity { run, host, rank: rank().unwrap_or(0), pid, path }
}

fn rank() -> Option<u32> {
    let number = |name| env::var(name).ok()?.trim().parse().ok();
    ["RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"].into_iter().find_map(number)
}

/// A name that the ranks of one launch agree on without talking.
fn name_run() -> String {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty() && value != "none");
    if let (Some(job), Some(step)) = (variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID"))
        && variable("SLURM_NTASKS").is_some_and(|tasks| tasks != "1")
    {
        return format!("slurm-{job}.{step}");
    }
    let is_launched = variable("LOCAL_RANK").is_some() || variable("OMPI_COMM_WORLD_RANK").is_some();
    let founder = if is_launched { parent_id() } else { process::id() };
    let started = start_time(founder).unwrap_or_else(|| now() as i64);
    let mut hasher = DefaultHasher::new();
    (founder, started).hash(&mut hasher);
    format!("{}-{:04x}", utc_minute(started), hasher.finish() & 0xffff)
}

/// Seconds since 1970.
pub(super) fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

fn start_time(pid: u32) -> Option<i64> {
    const TICKS_PER_SECOND: i64 = 100;
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks: i64 = status.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    let system = fs::read_to_string("/proc/stat").ok()?;
    let boot: i64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    Some(boot + ticks / TICKS_PER_SECOND)
}

fn utc_minute(seconds: i64) -> String {
    let mut time = MaybeUninit::<libc::tm>::zeroed();
    // SAFETY: both pointers are valid, and zeros are a valid `tm` should the call fail.
    let time = unsafe {
        libc::gmtime_r(&seconds, time.as_mut_ptr());
        time.assume_init()
    };
    let (year, month) = (time.tm_year + 1900, time.tm_mon + 1);
    format!("{year}{month:02}{:02}-{:02}{:02}", time.tm_mday, time.tm_hour, time.tm_min)
}

fn host_name() -> String {
    let mut name = [0_u8; 256];
    // SAFETY: the buffer is longer than the length given, so it also stays terminated.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// Makes text safe as part of a file name.
fn plain(text: &str) -> String {
    text.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"-_.".contains(letter), "_")
}

fn lossy<S: Serializer>(path: &path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_named_for_the_minute_it_began() {
        assert_eq!(utc_minute(1_798_180_200), "20261225-0630");
        assert!(start_time(process::id()).is_some_and(|started| (now() - started as f64).abs() < 3600.0));
    }
}
