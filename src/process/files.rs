//! Reads and writes files without touching the job's descriptors or signals, or making it wait for a disk.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::descriptors::go_private;
use super::fork::ForkLock;
use super::hooks;
use super::queue::Queue;
use super::stderr::say;
use super::threads::{self, ThreadId};

/// How long the job may wait for the disk at an epoch's end, at an error and at exit.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// Why a write was not taken.
pub const BEHIND: &str = "the disk is too far behind";

/// Every file is written from here, and so [`open`], [`append`] and [`replace`] are for its writes.
pub static QUEUE: Queue = Queue::new(c"caulk-write", 16 << 20);

/// Waits until all that was written so far is in its file, and says whether it is.
pub fn settle(patience: Duration) -> bool {
    QUEUE.settle(patience)
}

/// Queues a write that may have something to tell the user, and waits: a moment, if there is no `patience`.
///
/// If it is done by then, that is returned, since Python can say it without breaking a progress bar.
/// Otherwise it is said when it comes. The error is [`BEHIND`].
pub fn write(
    bytes: usize,
    patience: Option<Duration>,
    body: impl FnOnce() -> Option<String> + Send + 'static,
) -> io::Result<Option<String>> {
    #[derive(Default)]
    struct Notice(OnceLock<Option<String>>);
    impl Drop for Notice {
        fn drop(&mut self) {
            self.0.take().flatten().into_iter().for_each(say);
        }
    }
    let notice = Arc::new(Notice::default());
    let shared = notice.clone();
    if !QUEUE.push(bytes, move || _ = shared.0.set(body())) {
        return Err(io::Error::other(BEHIND));
    }
    patience.map_or_else(|| QUEUE.linger(), |patience| _ = settle(patience));
    Ok(Arc::into_inner(notice).and_then(|mut notice| notice.0.take().flatten()))
}

/// Runs `body` on a thread with [its own descriptors](go_private), which is gone when this returns.
///
/// No open file may go in or come out, and `body` must take no lock that the caller holds. In a
/// process that can start no thread, it runs on the caller's.
pub fn apart<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let (mut body, mut outcome) = (Some(body), None);
    let mut run = || outcome = body.take().map(|body| catch_unwind(AssertUnwindSafe(body)));
    let borrowed: &mut (dyn FnMut() + Send) = &mut run;
    // SAFETY: only the lifetime changes, and this waits below until the thread has finished with it.
    let borrowed: &'static mut (dyn FnMut() + Send) = unsafe { std::mem::transmute(borrowed) };
    let finished = Arc::new(OnceLock::new());
    let finish = finished.clone();
    let started = hooks::FILE_THREAD.apply(|permit| {
        threads::spawn(permit, c"caulk-file", move || {
            go_private();
            borrowed();
            finish.get_or_init(ThreadId::current);
        })
    });
    match started {
        Ok(()) => finished.wait().wait_until_gone(),
        Err(_) => threads::without_write_signals(run),
    }
    outcome.expect("the body has run").unwrap_or_else(|panic| resume_unwind(panic))
}

/// Opens a file for writing, and makes its folder if need be.
pub fn open(path: &Path, options: &OpenOptions) -> io::Result<File> {
    // It would hold up the queue until someone read it.
    if fs::metadata(path).is_ok_and(|status| status.file_type().is_fifo()) {
        return Err(io::Error::other("it is a pipe"));
    }
    make_folders_above(path).and_then(|()| options.open(path))
}

/// A folder that caulk once found there is the job's, and stays away if the job removes it.
pub fn make_folders_above(path: &Path) -> io::Result<()> {
    static WAS_FOUND: ForkLock<HashMap<PathBuf, bool>> = ForkLock::new();
    let is_ours =
        |folder: &&Path| !folder.as_os_str().is_empty() && WAS_FOUND.lock().get(*folder) != Some(&true);
    let Some(folder) = path.parent().filter(is_ours) else { return Ok(()) };
    make_folders_above(folder)?;
    let was_found = match fs::create_dir(folder) {
        Ok(()) => false,
        Err(_) if folder.is_dir() => true,
        Err(error) => return Err(error),
    };
    WAS_FOUND.lock().entry(folder.into()).or_insert(was_found);
    Ok(())
}

/// Adds all of `bytes` or none, since half a line that a full disk left would spoil the next one too.
pub fn append(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(bytes).inspect_err(|_| _ = file.set_len(length))
}

/// Renames a whole new file over `path`, so that a reader or a kill never finds half of one.
///
/// A symbolic link stays, and nobody can read the new file or its draft who could not read the old.
pub fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Ok(status) if status.is_file() => Some(status),
        Ok(_) => return Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let path = &behind_links(path);
    let name = path.file_name().unwrap_or_default().display();
    let draft = &path.with_file_name(format!(".{name}.{}.tmp", process::id()));
    let attempt = || {
        let _ = fs::remove_file(draft);
        let mode = if old.is_some() { 0 } else { 0o666 };
        let new = open(draft, File::options().write(true).create_new(true).mode(mode))?;
        old.iter().for_each(|old| copy_rights(path, old, &new));
        fill(&new)?;
        drop(new);
        fs::rename(draft, path)
    };
    attempt().inspect_err(|_| _ = fs::remove_file(draft))
}

/// Unlike `canonicalize`, it also finds where a link's file has yet to be made.
fn behind_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.with_file_name(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default()
}

/// Some file systems have no owners, lists or modes, so no failure here stops the write.
fn copy_rights(path: &Path, old: &Metadata, new: &File) {
    const LIST: &CStr = c"system.posix_acl_access";
    let has_group =
        fchown(new, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(new, None, Some(old.gid())));
    let (path, mut list) = (CString::new(path.as_os_str().as_bytes()).unwrap_or_default(), [0_u8; 4096]);
    // SAFETY: the names are terminated, and each length is within the buffer.
    unsafe {
        match libc::getxattr(path.as_ptr(), LIST.as_ptr(), list.as_mut_ptr().cast(), list.len()) {
            length @ 1.. if has_group.is_ok() => {
                libc::fsetxattr(new.as_raw_fd(), LIST.as_ptr(), list.as_ptr().cast(), length as usize, 0)
            }
            // The folder may have given it one.
            _ => libc::fremovexattr(new.as_raw_fd(), LIST.as_ptr()),
        }
    };
    // Another group gets only what everyone had.
    let granted = if has_group.is_ok() { 0o777 } else { 0o707 | (old.mode() & 0o7) << 3 };
    let _ = new.set_permissions(Permissions::from_mode(old.mode() & granted));
}
