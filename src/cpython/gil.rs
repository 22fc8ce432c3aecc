//! A *hold*: a stretch of Python code during which no other thread is given the GIL.
//!
//! A thread that waits for the GIL asks for it once it has waited a whole interval with no switch. So a
//! hold counts a switch, which voids the waits that have begun, and lengthens the interval for later ones.
//! `sys.setswitchinterval` does only the second, and would give the GIL away for that long.
//!
//! A request that was made already must be served first, under the job's own interval. So it takes two
//! calls of [`Switching::try_hold`], with Python code between them, in which the interpreter serves it.

use std::cell::{Cell, UnsafeCell};
use std::mem::offset_of;
use std::ptr;
use std::time::{Duration, Instant};

use super::api::Api;

/// The time that two calls in a row may need, in microseconds.
const LEAST_INTERVAL: u64 = 1000;

/// The start of `_gil_runtime_state`, which is the same from 3.10 to 3.14.
#[repr(C)]
struct State {
    /// In microseconds.
    interval: Cell<u64>,
    last_holder: Cell<usize>,
    locked: Cell<i32>,
    switches: Cell<u64>,
    released: UnsafeCell<libc::pthread_cond_t>,
    mutex: UnsafeCell<libc::pthread_mutex_t>,
}

/// Used only by the thread that has the GIL, which alone writes the fields of [`State`].
pub struct Switching {
    state: &'static State,
    /// The job's interval, and the one that was put in its place. Both are zero outside a hold.
    replaced: (u64, u64),
    /// The count of switches after the last call, and when that was.
    counted: Option<(u64, Instant)>,
}

/// How often the GIL has changed hands. Only the thread that has it may ask.
#[derive(Clone, Copy)]
pub struct Switches(usize);

impl Switches {
    #[inline]
    pub fn count(&self) -> u64 {
        // SAFETY: this is the count in the interpreter's state, which is static.
        unsafe { (self.0 as *const u64).read() }
    }

    /// For a hold of the job's own thread, which the analysis cannot be in the middle of.
    pub fn switching(&self) -> Switching {
        let state = ptr::with_exposed_provenance::<State>(self.0 - offset_of!(State, switches));
        // SAFETY: the count is a field of that state.
        Switching { state: unsafe { &*state }, replaced: (0, 0), counted: None }
    }
}

impl Switching {
    pub fn switches(&self) -> Switches {
        Switches(ptr::from_ref(self.state).expose_provenance() + offset_of!(State, switches))
    }

    /// Finds the state in `_PyRuntime`, by its first three fields. None unless just one place fits.
    ///
    /// # Safety
    /// This thread has the GIL, here and in every other call. `interval` is the interpreter's.
    pub unsafe fn find(interval: u64) -> Option<Self> {
        let api = Api::get()?;
        let thread = api.this_thread();
        let (runtime, bytes) = api.files().definition(c"_PyRuntime")?;
        let offsets = (0..bytes.checked_sub(size_of::<State>())?).step_by(align_of::<State>());
        // SAFETY: each place is aligned and inside the symbol, and any bits are a valid number.
        let mut places =
            offsets.map(|at| unsafe { runtime.byte_add(at).cast::<State>().as_ref() }).filter(|state| {
                (state.last_holder.get(), state.locked.get(), state.interval.get()) == (thread, 1, interval)
            });
        let state = places.next()?;
        places.next().is_none().then_some(Self { state, replaced: (0, 0), counted: None })
    }

    /// Whether a hold has begun. After `longest` it lapses, so that no mistake can hang the job.
    pub fn try_hold(&mut self, longest: Duration) -> bool {
        self.change(|this| {
            let state = this.state;
            let interval = Duration::from_micros(state.interval.get());
            // Then no wait can have ended since the last call, and no request from before it is left.
            let is_clear = this
                .counted
                .is_some_and(|(switches, at)| switches == state.switches.get() && at.elapsed() < interval);
            let jobs = this.jobs_interval();
            let ours = if is_clear { longest.as_micros() as u64 } else { LEAST_INTERVAL }.max(jobs);
            state.interval.set(ours);
            state.switches.set(state.switches.get().wrapping_add(1));
            this.replaced = (jobs, ours);
            this.counted = Some((state.switches.get(), Instant::now()));
            is_clear
        })
    }

    pub fn release(&mut self) {
        self.change(|this| {
            this.state.interval.set(this.jobs_interval());
            (this.replaced, this.counted) = ((0, 0), None);
            // SAFETY: this is the condition that waiters sleep on. They wake, and read the interval again.
            unsafe { libc::pthread_cond_broadcast(this.state.released.get()) };
        });
    }

    /// The job may have set another between two calls.
    fn jobs_interval(&self) -> u64 {
        let (now, (jobs, ours)) = (self.state.interval.get(), self.replaced);
        if ours == now { jobs } else { now }
    }

    /// Waiters read the fields under this mutex.
    fn change<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let mutex = self.state.mutex.get();
        // SAFETY: the interpreter made the mutex, and nobody keeps it while waiting for the GIL.
        unsafe { libc::pthread_mutex_lock(mutex) };
        let result = body(self);
        // SAFETY: it was locked above.
        unsafe { libc::pthread_mutex_unlock(mutex) };
        result
    }
}
