//! Which process of which run is writing.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::successors;
use std::os::unix::process::parent_id;
use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{env, fs, process};

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize, Serializer};

use super::launches::Launches;
use crate::process::files::apart;
use crate::process::fork::ForkLock;
use crate::settings::settings;

#[derive(Clone, Debug, Serialize)]
pub struct Identity {
    pub run: String,
    pub host: &'static str,
    pub rank: u32,
    pub pid: u32,
    /// The report file, unless `CAULK_DIR` is off.
    #[serde(serialize_with = "lossy")]
    pub path: Option<PathBuf>,
}

/// A place in a launch that the environment does not tell, such as a process group's.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Membership {
    pub run: Option<String>,
    pub rank: Option<u32>,
}

/// What a forked child inherits.
struct Job {
    run: String,
    host: String,
    /// Absolute, so that a job which changes directory keeps its file.
    folder: Option<PathBuf>,
}

static JOB: OnceBox<Job> = OnceBox::new();
static MODE: ForkLock<Option<String>> = ForkLock::new();
static NOTED_RANK: ForkLock<Option<Option<u32>>> = ForkLock::new();
static MEMBERSHIP: ForkLock<Membership> = ForkLock::new();

pub fn set_mode(mode: String) {
    *MODE.lock() = Some(mode);
}

/// Until the Python package says otherwise, the library was loaded to place blocks.
pub fn mode() -> String {
    MODE.lock().as_deref().unwrap_or("pool").to_owned()
}

pub(super) fn set_membership(membership: Membership) {
    *MEMBERSHIP.lock() = membership;
}

/// Some jobs set `RANK` themselves after they start. Call this with the GIL, which Python has for `setenv`:
/// before glibc 2.41, a read beside that call may be of freed memory.
pub fn note_rank() {
    *NOTED_RANK.lock() = Some(rank());
}

pub fn identity() -> Identity {
    let Job { run, host, folder } = JOB.get_or_init(|| {
        let absolute = |folder: &PathBuf| path::absolute(folder).unwrap_or_else(|_| folder.clone());
        let folder = settings().report_folder.as_ref().map(absolute);
        Box::new(Job { run: name_run(&variable, folder.as_deref()), host: host_name(), folder })
    });
    let membership = MEMBERSHIP.lock().clone();
    let run = membership.run.unwrap_or_else(|| run.clone());
    let pid = process::id();
    let path =
        folder.as_ref().map(|folder| folder.join(format!("{}-{}-{pid}.jsonl", plain(&run), plain(host))));
    let noted = *NOTED_RANK.lock();
    Identity {
        run,
        host,
        rank: membership.rank.or_else(|| noted.unwrap_or_else(rank)).unwrap_or(0),
        pid,
        path,
    }
}

/// The report folder, once the process has an identity.
pub(super) fn folder() -> Option<&'static Path> {
    JOB.get()?.folder.as_deref()
}

/// A name for a launch that this process, or its parent, leads.
pub fn name_launch(founder: u32) -> String {
    if slurm_step(&variable).is_some() { identity().run } else { name_after(founder) }
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn rank() -> Option<u32> {
    let number = |name| variable(name)?.trim().parse().ok();
    // Slurm comes late, since it also numbers the launchers that it starts.
    ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK"].into_iter().find_map(number)
}

/// A name that the ranks of one launch agree on without talking.
fn name_run(variable: Variables, folder: Option<&Path>) -> String {
    let size = |name| variable(name).and_then(|value| value.trim().parse::<u32>().ok());
    let world = size("WORLD_SIZE").or_else(|| size("OMPI_COMM_WORLD_SIZE")).unwrap_or(1);
    let here = size("LOCAL_WORLD_SIZE").or_else(|| size("OMPI_COMM_WORLD_LOCAL_SIZE"));
    let numbered = |name: String, world| match (folder, variable("TORCHELASTIC_RESTART_COUNT")) {
        (None, _) => name,
        (Some(folder), restarts) => {
            let is_restart = restarts.is_some_and(|count| count != "0");
            let (folder, host) = (folder.to_owned(), plain(&host_name()));
            let (rank, ancestors) = (rank().unwrap_or(0), ancestors());
            Launches { folder, name, host, rank, world, is_restart, ancestors }.name_this_one()
        }
    };
    if let Some(name) = slurm_step(variable) {
        // A step may run one job after another, and its nodes stay the same.
        numbered(name, u32::MAX)
    } else if world == 1 {
        name_after(process::id())
    } else if here != Some(world) && variable("MASTER_ADDR").is_some() {
        // Nodes share no process and no clock. All that they have in common is where they meet.
        let meeting = ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"].map(variable);
        numbered(format!("rendezvous-{:016x}", hash((meeting, folder))), world)
    } else if variable("TORCHELASTIC_RUN_ID").or_else(|| variable("OMPI_COMM_WORLD_SIZE")).is_some() {
        name_after(parent_id())
    } else {
        // The parent may be a shell, which starts one job after another.
        let meeting = hash((folder, variable("MASTER_PORT"))) as u32;
        numbered(format!("{}-{meeting:08x}", name_after(parent_id())), world)
    }
}

fn slurm_step(variable: Variables) -> Option<String> {
    let (job, step) = (variable("SLURM_JOB_ID")?, variable("SLURM_STEP_ID")?);
    // A step of one task may be a shell, in which many jobs run.
    variable("SLURM_STEP_NUM_TASKS").or_else(|| variable("SLURM_NTASKS")).filter(|tasks| tasks != "1")?;
    let requeued = variable("SLURM_RESTART_COUNT").filter(|count| count != "0");
    Some(format!("slurm-{job}.{step}{}", requeued.map(|count| format!("-r{count}")).unwrap_or_default()))
}

/// Containers repeat host names and process ids, so the kernel's boot and the namespace count too.
fn name_after(founder: u32) -> String {
    let started = start_time(founder).unwrap_or_else(|| now() as i64);
    let place =
        apart(|| (fs::read("/proc/sys/kernel/random/boot_id").ok(), fs::read_link("/proc/self/ns/pid").ok()));
    let founder = (founder, start_ticks(founder).unwrap_or(started), place, host_name());
    format!("{}-{:016x}", utc_minute(started), hash(founder))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Seconds since 1970.
pub(super) fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

/// Whether a time, in seconds since 1970, is after this process started and not in the future.
pub(super) fn has_happened_during_job(time: i64) -> bool {
    // The start is the sum of two figures that were rounded down.
    start_time(process::id()).is_some_and(|started| (started + 3..=now() as i64).contains(&time))
}

fn start_time(pid: u32) -> Option<i64> {
    const TICKS_PER_SECOND: i64 = 100;
    let system = apart(|| fs::read_to_string("/proc/stat").ok())?;
    let boot: i64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
    Some(boot + start_ticks(pid)? / TICKS_PER_SECOND)
}

/// When a process began, in the kernel's ticks since it booted.
pub fn start_ticks(pid: u32) -> Option<i64> {
    figure_of(pid, 19)
}

/// This process's parent, and so on upwards.
fn ancestors() -> Vec<u32> {
    successors(Some(parent_id()), |&pid| figure_of(pid, 1).filter(|&parent| parent > 1)).take(64).collect()
}

/// One of the kernel's figures, counted from the process's state.
fn figure_of<T: FromStr>(pid: u32, index: usize) -> Option<T> {
    let status = apart(|| fs::read(format!("/proc/{pid}/stat")).ok())?;
    String::from_utf8_lossy(&status).rsplit_once(')')?.1.split_whitespace().nth(index)?.parse().ok()
}

fn utc_minute(seconds: i64) -> String {
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds.unsigned_abs()));
    format!("{:.16}", time.to_string()).replace(['-', ':'], "").replace('T', "-")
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

fn lossy<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_named_for_the_minute_it_began() {
        assert_eq!(utc_minute(1_798_180_200), "20261225-0630");
        assert!(start_time(process::id()).is_some_and(|started| (now() - started as f64).abs() < 3600.0));
    }

    fn name_with(settings: &str) -> String {
        let variable = |name: &str| {
            let mut pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.rfind(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        name_run(&variable, None)
    }

    #[test]
    fn a_slurm_step_of_many_tasks_is_one_run() {
        let step = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_NTASKS=4";
        assert_eq!(name_with(step), "slurm-77.2");
        assert_eq!(name_with(&format!("{step} SLURM_RESTART_COUNT=1")), "slurm-77.2-r1");
        assert_eq!(name_with(&format!("{step} SLURM_STEP_NUM_TASKS=1")), name_after(process::id()));
    }

    #[test]
    fn nodes_agree_by_their_rendezvous_and_ranks_of_one_node_by_their_launcher() {
        let nodes = "WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500";
        assert_eq!(name_with(&format!("{nodes} RANK=0")), name_with(&format!("{nodes} RANK=3")));
        assert_ne!(name_with(nodes), name_with(&format!("{nodes} TORCHELASTIC_RUN_ID=other")));
        assert!(name_with(nodes).starts_with("rendezvous-"));
        assert_eq!(
            name_with(&format!("{nodes} LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none")),
            name_after(parent_id())
        );
    }

    #[test]
    fn a_stray_local_rank_does_not_join_all_that_one_shell_starts() {
        assert_eq!(name_with("LOCAL_RANK=0"), name_after(process::id()));
    }
}
