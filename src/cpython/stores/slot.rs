//! Each thread's slot for a C trace function, which is taken only while no thread has another's in it.
//!
//! The function has no object, so `sys.gettrace()` stays `None`. A tracer of the job's simply replaces it.

use std::ffi::{CStr, c_char, c_int};
use std::iter::successors;
use std::mem::transmute;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use once_cell::race::OnceBox;

use crate::cpython::api::Raw;
use crate::cpython::gil::Switches;
use crate::cpython::layout::{Direct, Memory, Tracing, object};
use crate::cpython::threads::is_analysing;
use crate::cpython::{self, Interpreter};
use crate::process::hooks;

type Tracer = extern "C" fn(Raw, Raw, c_int, Raw) -> c_int;
type Set = unsafe extern "C" fn(Option<Tracer>, Raw);
type Audit = unsafe extern "C" fn(*const c_char, *const c_char, ...) -> c_int;
type Follow = unsafe extern "C" fn(usize) -> usize;
type Intern = unsafe extern "C" fn(*const c_char) -> usize;
type Tell = unsafe extern "C" fn(usize);

/// Read from here, since a function need not have one address.
static OURS: Tracer = super::trace;

/// Whether some thread is left untraced for a [fragile](Slots::are_fragile) frame.
pub static HAS_SPARED: AtomicBool = AtomicBool::new(false);

enum Way {
    /// Until 3.11 the slot is written directly, which no audit hook hears. 3.11 has two functions that
    /// then work out the flag in the thread's C frame.
    Write { c_frame: usize, refresh: Option<[Tell; 2]> },
    /// From 3.12 the interpreter must also rewrite its bytecode.
    Ask { all: Set, own: Set },
}

/// Only a thread that has the GIL can get this, and it must not keep it past that.
pub struct Slots {
    pub interpreter: &'static Interpreter,
    pub layout: Tracing,
    way: Way,
    main_interpreter: usize,
    first_thread: Follow,
    next_thread: Follow,
    thread_id: Follow,
    audit: Audit,
    dictionary_place: Follow,
    is_refused: AtomicBool,
    /// The address of the interned string "resize", which is never freed.
    resize: usize,
}

impl Slots {
    /// # Safety
    /// This thread has the GIL for as long as it uses the result.
    pub unsafe fn get() -> Option<&'static Self> {
        static SLOTS: OnceBox<Option<Slots>> = OnceBox::new();
        SLOTS.get_or_init(|| Box::new(Self::find())).as_ref()
    }

    fn find() -> Option<Self> {
        let interpreter = cpython::interpreter()?;
        let layout = interpreter.layout.tracing?;
        let find = |name: &CStr| interpreter.api.address_of(name);
        // SAFETY: each signature is the one that CPython's headers declare, with addresses for pointers.
        unsafe {
            let follow = |name| find(name).map(|found| transmute::<NonNull<_>, Follow>(found));
            let tell = |name| find(name).map(|found| transmute::<NonNull<_>, Tell>(found));
            let set = |name| find(name).map(|found| transmute::<NonNull<_>, Set>(found));
            let way = match layout.c_frame {
                Some(c_frame) => {
                    let both = tell(c"PyThreadState_EnterTracing").zip(tell(c"PyThreadState_LeaveTracing"));
                    Way::Write { c_frame, refresh: both.map(Into::into) }
                }
                None => Way::Ask { all: set(c"PyEval_SetTraceAllThreads")?, own: set(c"PyEval_SetTrace")? },
            };
            Some(Self {
                interpreter,
                layout,
                way,
                main_interpreter: follow(c"PyThreadState_GetInterpreter")?(interpreter.api.this_thread()),
                first_thread: follow(c"PyInterpreterState_ThreadHead")?,
                next_thread: follow(c"PyThreadState_Next")?,
                thread_id: follow(c"PyThreadState_GetID")?,
                audit: transmute::<NonNull<_>, Audit>(find(c"PySys_Audit")?),
                dictionary_place: follow(c"_PyObject_GetDictPtr")?,
                is_refused: AtomicBool::new(false),
                resize: transmute::<NonNull<_>, Intern>(find(c"PyUnicode_InternFromString")?)(
                    c"resize".as_ptr(),
                ),
            })
        }
    }

    /// For the states of live threads, and their frames.
    pub fn memory(&self) -> Direct {
        // SAFETY: the layout was checked, and no thread changes its frames or leaves without the GIL.
        unsafe { Direct::new() }
    }

    /// The state of each thread, newest first.
    pub fn threads(&self) -> impl Iterator<Item = usize> {
        let known = |state: usize| (state != 0).then_some(state);
        // SAFETY: a state leaves the list only with the GIL. One that joins it may cut this walk short.
        successors(known(unsafe { (self.first_thread)(self.main_interpreter) }), move |&state| unsafe {
            known((self.next_thread)(state))
        })
    }

    /// The address of an instance's dictionary.
    ///
    /// # Safety
    /// The instance is alive, and of a class that never keeps attributes without one, so nothing is allocated.
    pub unsafe fn dictionary_of(&self, instance: usize) -> Option<usize> {
        // SAFETY: as the caller promises.
        self.memory().word(Some(unsafe { (self.dictionary_place)(instance) }).filter(|&place| place != 0)?)
    }

    /// It rises when a thread begins.
    pub fn newest_thread(&self) -> usize {
        // SAFETY: the state is in the list.
        self.threads().next().map_or(0, |state| unsafe { (self.thread_id)(state) })
    }

    fn tracer(&self, state: usize) -> usize {
        self.memory().word(state + self.layout.function).unwrap_or(0)
    }

    fn job_traces(&self) -> bool {
        self.threads().any(|state| ![0, OURS as usize].contains(&self.tracer(state)))
    }

    /// For each of a thread's frames from the innermost, whether tracing could make it fail.
    ///
    /// `ndarray.resize` raises if it counts one reference more than it expects.
    fn are_fragile(&self, state: usize) -> impl Iterator<Item = bool> {
        let (layout, memory) = (&self.interpreter.layout, self.memory());
        let may_resize = move |frame| {
            let names = memory.word(layout.code(memory, frame)? + self.layout.names?)?;
            let name = |index| memory.word(names + object::TUPLE_ITEMS + index * size_of::<usize>());
            Some((0..memory.word(names + object::LENGTH)?).any(|index| name(index) == Some(self.resize)))
        };
        layout.frames(memory, state).map_while(may_resize)
    }

    /// Call it at every event, since a greenlet resumes a frame with no event of its own.
    pub fn spare_if_fragile(&self) {
        if self.are_fragile(self.interpreter.api.this_thread()).next() == Some(true) {
            HAS_SPARED.store(true, Ordering::Relaxed);
            self.leave_own();
        }
    }

    /// Whether changing a slot runs the job's audit hooks.
    fn runs_hooks(&self) -> bool {
        matches!(self.way, Way::Ask { .. }) && !self.is_refused.load(Ordering::Relaxed)
    }

    /// Runs the handlers of signals that wait, which inside an audit hook would have their exceptions dropped.
    /// True if one has raised.
    pub fn is_interrupted(&self) -> bool {
        // SAFETY: this thread has the GIL.
        self.runs_hooks() && unsafe { (self.interpreter.api.check_signals)() } != 0
    }

    /// Runs `change` in a hold. The interpreter keeps a pointer to each thread's state across an audit hook,
    /// and that thread must not end meanwhile. The analysis has a hold already.
    pub fn undisturbed<T>(&self, switches: Switches, change: impl FnOnce() -> T) -> T {
        const LONGEST_HOLD: Duration = Duration::from_millis(50);
        const TRIES: usize = 8;
        if is_analysing() || !self.runs_hooks() {
            return change();
        }
        let mut switching = switches.switching();
        // The hooks are the Python code that serves an earlier request for the GIL.
        (0..TRIES).find(|_| switching.try_hold(LONGEST_HOLD) || !self.may_change());
        let changed = change();
        switching.release();
        changed
    }

    /// Whether the job's audit hooks let a slot be changed. The interpreter would print each refusal, so they
    /// are asked beforehand, and never again once one has refused. A slot that is taken then stays so, idle.
    fn may_change(&self) -> bool {
        if self.runs_hooks() {
            // SAFETY: this thread has the GIL, and the event has no arguments.
            unsafe {
                if (self.audit)(c"sys.settrace".as_ptr(), ptr::null()) != 0 {
                    (self.interpreter.api.clear_error)();
                    self.is_refused.store(true, Ordering::Relaxed);
                }
            }
        }
        !self.is_refused.load(Ordering::Relaxed)
    }

    /// False if the job has a tracer of its own, or forbids one.
    pub fn take_all(&self) -> bool {
        let take = |_: &_| {
            if !self.may_change() {
                return Err("an audit hook refuses tracing");
            }
            if self.job_traces() {
                return Err("the job has a tracer of its own");
            }
            self.set_all(0, Some(OURS));
            Ok(())
        };
        hooks::STORES.apply(take).is_ok()
    }

    /// From 3.12, beside a tracer of the job's, each thread is left to [`Self::leave_own`].
    pub fn leave_all(&self) {
        let is_taken = || self.threads().any(|state| self.tracer(state) == OURS as usize);
        // An audit hook may let another thread set a tracer, so that is looked for afterwards.
        if matches!(self.way, Way::Write { .. }) || (is_taken() && self.may_change() && !self.job_traces()) {
            self.set_all(OURS as usize, None);
        }
        hooks::STORES.removed();
    }

    pub fn leave_own(&self) {
        let state = self.interpreter.api.this_thread();
        match self.way {
            _ if state == 0 || self.tracer(state) != OURS as usize || !self.may_change() => {}
            Way::Write { .. } => self.write(state, None),
            // SAFETY: this thread has the GIL.
            Way::Ask { own, .. } => unsafe { own(None, ptr::null_mut()) },
        }
    }

    fn set_all(&self, old: usize, new: Option<Tracer>) {
        // On 3.10 nothing else keeps the analysis from being traced.
        let spared = if is_analysing() && new.is_some() { self.interpreter.api.this_thread() } else { 0 };
        let mut states = self.threads().filter(|&state| state != spared && self.tracer(state) == old);
        match self.way {
            Way::Write { .. } => states.for_each(|state| {
                match new.is_some() && self.are_fragile(state).any(|is_fragile| is_fragile) {
                    true => HAS_SPARED.store(true, Ordering::Relaxed),
                    false => self.write(state, new),
                }
            }),
            // SAFETY: this thread has the GIL.
            Way::Ask { all, .. } if states.next().is_some() => unsafe { all(new, ptr::null_mut()) },
            Way::Ask { .. } => {}
        }
    }

    fn write(&self, state: usize, tracer: Option<Tracer>) {
        let Way::Write { c_frame, refresh } = self.way else { return };
        // 3.11 lists a state just before it fills it in.
        let Some(c_frame) = self.memory().word(state + c_frame).filter(|&at| at != 0) else { return };
        // SAFETY: these are the writes of `_PyEval_SetTrace`, which may be given any thread's state. A C
        // frame begins with the flag, and the profile function comes just before the trace function.
        unsafe {
            let slot = (state + self.layout.function) as *mut Option<Tracer>;
            slot.write(tracer);
            match refresh {
                Some(both) => both.into_iter().for_each(|tell| tell(state)),
                None => (c_frame as *mut c_int).write(tracer.or(slot.sub(1).read()).is_some().into()),
            }
        }
    }
}
