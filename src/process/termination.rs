//! Appends a line to a file when SIGTERM ends the process, which then dies of that signal as it would have.
//!
//! The handler only ever stands in for the default action, and `sigaction` calls it that: libraries such as SDL
//! install their own only over the default. It may interrupt `malloc` or the holder of any lock, so the line is
//! made beforehand and nothing here allocates once the signal has come.

use std::ffi::{CString, c_int, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{fs, mem, process, ptr, thread};

use libc::{SIG_DFL, SIGTERM, sighandler_t};

use super::detour::detour;
use super::files;
use super::hooks::{self, Unhooked};
use super::linker::{self, Original};

type Sigaction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
type Kill = unsafe extern "C" fn(libc::pid_t, c_int) -> c_int;

/// How long death waits for a slow disk.
const PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_TIME: usize = 24;

struct LastWords {
    pid: u32,
    path: CString,
    /// It has room for the time and the ending.
    text: Vec<u8>,
    ending: &'static str,
}

/// Null, or a box that belongs to whoever swaps it out.
static WORDS: AtomicPtr<LastWords> = AtomicPtr::new(ptr::null_mut());
/// The id of the process that wants the handler, or 0. The functions below are redirected by then.
static LISTENER: AtomicU32 = AtomicU32::new(0);
/// libc's `sigaction`, which its `signal` calls too, and the one that libpthread had until glibc 2.34.
static ORIGINALS: [Original<Sigaction>; 2] = [const { Original::new() }; 2];
/// libc's `kill`, which its `killpg` calls too.
static KILL: Original<Kill> = Original::new();
static IS_PREPARED: AtomicBool = AtomicBool::new(false);
static HAS_COME: AtomicBool = AtomicBool::new(false);
static IS_WRITTEN: AtomicBool = AtomicBool::new(false);

/// Sets the line: `opening`, the seconds since 1970, and `ending`. Returns the most bytes that it can have.
pub fn leave(path: &Path, mut opening: Vec<u8>, ending: &'static str) -> usize {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return 0 };
    let length = opening.len() + LONGEST_TIME + ending.len();
    opening.reserve_exact(length - opening.len());
    let words = Box::new(LastWords { pid: process::id(), path, text: opening, ending });
    set_words(Some(words));
    length
}

fn set_words(words: Option<Box<LastWords>>) {
    let old = WORDS.swap(words.map_or(ptr::null_mut(), Box::into_raw), SeqCst);
    if !old.is_null() {
        // SAFETY: it came from a box, and the swap gave it to this thread alone.
        drop(unsafe { Box::from_raw(old) });
    }
}

/// Call it before [`listen`], and without the GIL, since it waits for the loader.
pub fn prepare() {
    // The first process of a container is not ended by the default action, but would be interrupted by a handler.
    IS_PREPARED.store(process::id() != 1 && !WORDS.load(SeqCst).is_null() && redirect().is_ok(), SeqCst);
}

/// Stands in for the default action whenever the job has that, if there is a line to write.
pub fn listen() {
    if IS_PREPARED.load(SeqCst) {
        LISTENER.store(process::id(), SeqCst);
        replace(SIG_DFL, handler());
    }
}

/// At exit, and in a forked child until it does work of its own.
pub fn stop_listening() {
    if LISTENER.swap(0, SeqCst) != 0 {
        replace(handler(), SIG_DFL);
    }
    set_words(None);
}

fn redirect() -> Result<(), Unhooked> {
    hooks::SIGTERM.install(|permit| {
        let of_libc = linker::find(c"libc.so.6", c"sigaction").ok_or(Unhooked::NotLoaded)?;
        let of_libpthread = linker::find(c"libpthread.so.0", c"sigaction").filter(|&it| it != of_libc);
        let sender = linker::find(c"libc.so.6", c"kill").ok_or(Unhooked::NotLoaded)?;
        // SAFETY: the types are those of signal.h, none has a loop, and jobs seldom call them.
        unsafe {
            detour(permit, sender, &KILL, kill)?;
            detour(permit, of_libc, &ORIGINALS[0], sigaction::<0>)?;
            of_libpthread.map_or(Ok(()), |it| detour(permit, it, &ORIGINALS[1], sigaction::<1>))
        }
    })
}

/// Gives the handler to whoever sets the default action, and the default action to whoever would find the handler.
unsafe extern "C" fn sigaction<const CALL: usize>(
    number: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: this is the hook for that call. Each pointer is null or valid, and libc's own would follow it too.
    unsafe {
        let wants_default = number == SIGTERM && new.as_ref().is_some_and(|new| new.sa_sigaction == SIG_DFL);
        let ours = (wants_default && is_listener()).then(|| action_of(handler()));
        let status = ORIGINALS[CALL].get()(number, ours.as_ref().map_or(new, ptr::from_ref), old);
        if let Some(old) = old.as_mut().filter(|old| status == 0 && old.sa_sigaction == handler()) {
            *old = action_of(SIG_DFL);
        }
        status
    }
}

/// The default action ends a process before its own `kill` returns, so the sender must not go on to exit otherwise.
unsafe extern "C" fn kill(target: libc::pid_t, number: c_int) -> c_int {
    // SAFETY: this is the hook for that call.
    let status = unsafe { KILL.get()(target, number) };
    // SAFETY: the call has no preconditions.
    let is_to_itself = || [process::id().cast_signed(), 0, -unsafe { libc::getpgrp() }].contains(&target);
    let is_fatal = status == 0 && number == SIGTERM && is_to_itself() && stands_in() && !is_blocked();
    // Another thread may yet take it with `sigwait`, and then the handler never starts.
    if is_fatal && wait_for(&HAS_COME) {
        write_and_die();
    }
    status
}

fn is_blocked() -> bool {
    // SAFETY: zeros are a valid set, which the first call fills.
    unsafe {
        let mut mask: libc::sigset_t = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut mask);
        libc::sigismember(&mask, SIGTERM) == 1
    }
}

/// Whether the signal would now reach our handler in the process that has a line to write.
fn stands_in() -> bool {
    is_listener() && exchange(None).sa_sigaction == handler()
}

/// A child of `vfork` has its parent's handler and memory, and is not.
fn is_listener() -> bool {
    LISTENER.load(SeqCst) == process::id()
}

/// For a thread that blocks the signal. The default action ends a wait that no handler can, as on a hung NFS
/// mount. So if the signal is waiting for such a thread, this one takes it.
pub fn take_if_stuck() {
    let is_waiting = || {
        // SAFETY: zeros are a valid set, which the first call fills.
        let is_pending = unsafe {
            let mut pending: libc::sigset_t = mem::zeroed();
            libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, SIGTERM) == 1
        };
        is_pending && stands_in()
    };
    if is_waiting() && files::apart(has_stuck_taker) && is_waiting() {
        write_and_die();
    }
}

/// Whether a thread that does not block the signal is in such a wait.
fn has_stuck_taker() -> bool {
    let is_stuck = |status: String| {
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let blocked = field("SigBlk:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        field("State:").is_some_and(|state| state.starts_with('D'))
            && blocked.is_some_and(|mask| mask & 1 << (SIGTERM - 1) == 0)
    };
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok()).any(is_stuck)
}

fn handler() -> sighandler_t {
    handle as extern "C" fn(c_int) as sighandler_t
}

fn action_of(function: sighandler_t) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and are the default one.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    if function != SIG_DFL {
        (action.sa_sigaction, action.sa_flags) = (function, libc::SA_ONSTACK | libc::SA_RESTART);
        // SAFETY: the set is valid. None of the job's handlers runs inside ours, and the writer gets this mask.
        unsafe { libc::sigfillset(&mut action.sa_mask) };
    }
    action
}

/// Gives the kernel's true action, and perhaps sets another. Only for a process that listens, or has done so.
fn exchange(new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action_of(SIG_DFL);
    // SAFETY: `listen` has filled it. The new action is the default, ours, or one that the kernel gave.
    unsafe { ORIGINALS[0].get()(SIGTERM, new.map_or(ptr::null(), ptr::from_ref), &mut old) };
    old
}

/// If another thread sets an action meanwhile, that is put back.
fn replace(expected: sighandler_t, with: sighandler_t) {
    if exchange(None).sa_sigaction == expected {
        let old = exchange(Some(&action_of(with)));
        if old.sa_sigaction != expected {
            exchange(Some(&old));
        }
    }
}

extern "C" fn handle(_: c_int) {
    write_and_die();
}

fn write_and_die() {
    if is_listener() {
        // `timeout` sends the signal twice, and the second waits for the first one's line.
        if !HAS_COME.swap(true, SeqCst) && !start_writer() {
            IS_WRITTEN.store(true, SeqCst);
        }
        wait_for(&IS_WRITTEN);
    }
    // SAFETY: the set is emptied before it is read, and all of these may be called in a handler.
    unsafe {
        let mut only: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, SIGTERM);
        exchange(Some(&action_of(SIG_DFL)));
        libc::raise(SIGTERM);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
    }
}

fn wait_for(flag: &AtomicBool) -> bool {
    let began = Instant::now();
    while !flag.load(SeqCst) && began.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(200));
    }
    flag.load(SeqCst)
}

/// The writer is a bare thread of the kernel's, since `pthread_create` allocates. It has a copy of the job's
/// descriptors and not the table itself, and the handler need not wait for it.
fn start_writer() -> bool {
    const STACK_WORDS: usize = 2048;
    static mut STACK: [u128; STACK_WORDS] = [0; STACK_WORDS];
    // SAFETY: the swap gives this thread the box, which is never freed.
    let words = unsafe { WORDS.swap(ptr::null_mut(), SeqCst).as_mut() };
    let Some(words) = words.filter(|words| words.pid == process::id()) else { return false };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let _ = write!(words.text, "{}.{:03}{}", now.as_secs(), now.subsec_millis(), words.ending);
    let shared = libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_SIGHAND | libc::CLONE_THREAD;
    // SAFETY: `HAS_COME` lets one thread come here, once, so the stack is the writer's alone. Of this thread's
    // local storage, which it shares, it touches only `errno`.
    unsafe {
        let top = (&raw mut STACK).cast::<u128>().add(STACK_WORDS);
        libc::clone(write_words, top.cast(), shared, ptr::from_mut(words).cast()) > 0
    }
}

/// It calls the kernel directly, since libc's wrappers would take it for the thread that started it.
extern "C" fn write_words(words: *mut c_void) -> c_int {
    use libc::{O_APPEND, O_CREAT, O_NONBLOCK, O_WRONLY, syscall};
    // SAFETY: `start_writer` has handed the words over. The descriptors are this thread's own.
    unsafe {
        let LastWords { path, text, .. } = &*words.cast::<LastWords>();
        syscall(libc::SYS_close, libc::STDIN_FILENO); // The job may have used up every number.
        let flags = O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK;
        let file = syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags, 0o666);
        if file >= 0 {
            syscall(libc::SYS_write, file, text.as_ptr(), text.len());
        }
    }
    IS_WRITTEN.store(true, SeqCst);
    0
}
