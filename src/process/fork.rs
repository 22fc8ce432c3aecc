//! A lock for process-wide state that a forked child can always take.

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{OnceLock, PoisonError};

use crate::process::hooks;
use crate::process::sync::{Mutex, MutexGuard, at_fork};

/// A mutex that is held across every fork, so that no child inherits it from a thread that it lacks.
///
/// A fork takes these in no set order, so take no other lock while holding one.
pub struct ForkLock<T> {
    mutex: OnceLock<Mutex<T>>,
}

trait Hold: Sync {
    fn hold(&'static self) -> Box<dyn Any>;
}

impl<T: Send> Hold for Mutex<T> {
    fn hold(&'static self) -> Box<dyn Any> {
        Box::new(take(self))
    }
}

static ALL: Mutex<Vec<&'static dyn Hold>> = Mutex::new(Vec::new());

/// Where a thread keeps its locks from one handler of `fork` to the next.
///
/// It has no destructor. To register one for a thread takes the dynamic loader's lock, for which a plain `fork`
/// does not wait, and whose holder may be waiting for the GIL.
pub struct AcrossFork<T>(ManuallyDrop<Cell<Option<T>>>);

impl<T> AcrossFork<T> {
    pub const fn empty() -> Self {
        Self(ManuallyDrop::new(Cell::new(None)))
    }

    pub fn keep(&self, locks: T) {
        self.0.set(Some(locks));
    }

    pub fn take(&self) -> Option<T> {
        self.0.take()
    }
}

thread_local! {
    static HELD: AcrossFork<Vec<Box<dyn Any>>> = const { AcrossFork::empty() };
}

impl<T: Default + Send> ForkLock<T> {
    #[expect(clippy::new_without_default, reason = "only a static can be locked")]
    pub const fn new() -> Self {
        Self { mutex: OnceLock::new() }
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        take(self.mutex.get().unwrap_or_else(|| self.enlist()))
    }

    /// For a caller that may be inside a handler of `fork`, where this very thread holds the lock.
    pub fn try_lock(&'static self) -> Option<MutexGuard<'static, T>> {
        self.mutex.get()?.try_lock().ok()
    }

    #[cold]
    fn enlist(&'static self) -> &'static Mutex<T> {
        prepare();
        let mut all = take(&ALL);
        let is_new = self.mutex.get().is_none();
        let mutex = self.mutex.get_or_init(Mutex::default);
        if is_new {
            all.push(mutex);
        }
        mutex
    }
}

/// Sets the fork handlers. A fork takes these locks after those of every handler that is set later.
pub fn prepare() {
    at_fork(&hooks::LOCKS_AT_FORK, before_fork, after_fork, after_fork);
}

fn take<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let all = take(&ALL);
    let mut locks: Vec<_> = all.iter().map(|mutex| mutex.hold()).collect();
    locks.push(Box::new(all));
    HELD.with(|held| held.keep(locks));
}

extern "C" fn after_fork() {
    HELD.with(AcrossFork::take);
}
