//! Throws and catches PyTorch's C++ exceptions.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{process, ptr};

use once_cell::race::OnceBox;

use super::{LIBC10, LIBC10_CUDA, Unsupported, symbol};
use crate::process::stderr::say;

/// `c10::Error::Error(SourceLocation, std::string)`.
pub const ERROR_CONSTRUCTOR: &CStr =
    c"_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

unsafe extern "C-unwind" {
    fn caulk_shim_throw(
        constructor: *const c_void,
        type_info: *const c_void,
        methods: *const usize,
        text: *const u8,
        length: usize,
    ) -> !;
    fn caulk_shim_try(
        body: unsafe extern "C-unwind" fn(*mut c_void),
        context: *mut c_void,
        type_info: *const c_void,
    ) -> bool;
}

/// `c10::Error`, or a subclass that adds no field.
///
/// Each is looked up once, before the pool starts. An allocation may have the GIL, and so must not wait for the loader.
pub struct ErrorClass {
    constructor: *const c_void,
    type_info: *const c_void,
    methods: *const usize,
}

// SAFETY: the pointers lead to torch's code and constants.
unsafe impl Send for ErrorClass {}
// SAFETY: as for `Send`.
unsafe impl Sync for ErrorClass {}

impl ErrorClass {
    /// The class that Python sees as `RuntimeError`.
    pub fn general() -> Result<&'static Self, Unsupported> {
        static CLASS: OnceBox<ErrorClass> = OnceBox::new();
        CLASS.get_or_try_init(|| Self::find(LIBC10, "N3c105ErrorE").map(Box::new))
    }

    /// The class that Python sees as `torch.OutOfMemoryError`.
    pub fn out_of_memory() -> Result<&'static Self, Unsupported> {
        static CLASS: OnceBox<ErrorClass> = OnceBox::new();
        // It has no home of its own: each library that throws it holds a copy, which differs by build.
        let find = |library| Self::find(library, "N3c1016OutOfMemoryErrorE");
        CLASS.get_or_try_init(|| find(LIBC10_CUDA).or_else(|_| find(c"libtorch_cpu.so")).map(Box::new))
    }

    fn find(library: &CStr, class: &str) -> Result<Self, Unsupported> {
        let name = |kind| std::ffi::CString::new(format!("{kind}{class}")).expect("class names have no NUL");
        // SAFETY: all three are plain pointers, which only the shim follows.
        unsafe {
            Ok(Self {
                constructor: symbol(LIBC10, ERROR_CONSTRUCTOR)?,
                type_info: symbol(library, &name("_ZTI"))?,
                // Methods start after the offset and the type. The base class's own would also do.
                methods: symbol(library, &name("_ZTV"))
                    .map_or(ptr::null(), |table: *const usize| table.add(2)),
            })
        }
    }

    /// Release every lock first, and stay outside [`contained`].
    pub fn throw(&self, text: &str) -> ! {
        // SAFETY: the three symbols belong to one class, and the shim copies the text.
        unsafe { caulk_shim_throw(self.constructor, self.type_info, self.methods, text.as_ptr(), text.len()) }
    }

    /// Runs `body`, and gives `None` if it throws this class. Other exceptions pass.
    pub fn catch<T>(&self, body: impl FnOnce() -> T) -> Option<T> {
        unsafe extern "C-unwind" fn call(context: *mut c_void) {
            // SAFETY: the shim hands back the pointer made below.
            unsafe { (*context.cast::<&mut dyn FnMut()>())() }
        }
        let (mut body, mut result) = (Some(body), None);
        let mut run: &mut dyn FnMut() = &mut || result = body.take().map(|body| body());
        // SAFETY: `run` outlives the call, and has the type that `call` expects.
        unsafe { caulk_shim_try(call, (&raw mut run).cast(), self.type_info) };
        result
    }
}

/// Raises `RuntimeError` in the calling torch.
#[cold]
pub fn throw(text: &str) -> ! {
    throw_as(ErrorClass::general(), text)
}

/// Raises `torch.OutOfMemoryError` in the calling torch.
#[cold]
pub fn throw_out_of_memory(text: &str) -> ! {
    throw_as(ErrorClass::out_of_memory(), text)
}

fn throw_as(class: Result<&ErrorClass, Unsupported>, text: &str) -> ! {
    match class {
        Ok(class) => class.throw(text),
        // torch takes a null pointer for success and launches kernels on it, so returning is worse.
        Err(missing) => {
            say(format_args!("{text}\nThis cannot be raised as an exception, because {missing}."));
            process::abort()
        }
    }
}

/// Runs caulk's own code for torch, and turns a panic into an exception that torch can handle.
#[inline(always)]
pub fn contained<T>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| throw("caulk failed internally (see above). CAULK=watch runs without its pool."))
}

/// Runs caulk's own code where torch cannot take an exception, as in a destructor or under its lock.
#[inline(always)]
pub fn quietly<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).ok()
}
