//! The functions of CPython's C interface that are used, found at run time.

use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::ptr::{self, NonNull};
use std::{mem, slice};

use once_cell::race::OnceBox;

use crate::process::elf::{File, Lasting};
use crate::process::linker;

pub type Raw = *mut c_void;

/// `PyMethodDef`.
#[repr(C)]
pub struct Method {
    pub(super) name: *const c_char,
    pub(super) function: extern "C" fn(Raw, Raw) -> Raw,
    pub(super) arguments: c_int,
    documentation: *const c_char,
}

/// `METH_VARARGS`, `METH_NOARGS` and `METH_O`.
#[derive(Clone, Copy)]
pub enum Arguments {
    Tuple = 1,
    None = 4,
    One = 8,
}

impl Method {
    pub const fn new(
        name: &'static CStr,
        function: extern "C" fn(Raw, Raw) -> Raw,
        arguments: Arguments,
    ) -> Self {
        Self { name: name.as_ptr(), function, arguments: arguments as c_int, documentation: ptr::null() }
    }
}

macro_rules! api {
    ($($field:ident = $($symbol:literal)|+: $signature:ty;)*) => {
        pub struct Api { $(pub $field: $signature,)* }

        impl Api {
            fn find() -> Option<Self> {
                Some(Self { $(
                    $field: {
                        let found = [$($symbol),+].into_iter().find_map(linker::find_global)?;
                        // SAFETY: each signature is the one that CPython's headers declare.
                        unsafe { mem::transmute::<NonNull<c_void>, $signature>(found) }
                    },
                )* })
            }
        }
    };
}

api! {
    // These need no GIL, given valid arguments.
    is_initialized = c"Py_IsInitialized": extern "C" fn() -> c_int;
    this_thread_state = c"PyGILState_GetThisThreadState": extern "C" fn() -> Raw;
    running_thread_state = c"PyThreadState_GetUnchecked" | c"_PyThreadState_UncheckedGet": extern "C" fn() -> Raw;
    add_pending_call = c"Py_AddPendingCall": extern "C" fn(extern "C" fn(Raw) -> c_int, usize) -> c_int;
    text_length = c"PyUnicode_GetLength": unsafe extern "C" fn(Raw) -> isize;
    text_character = c"PyUnicode_ReadChar": unsafe extern "C" fn(Raw, isize) -> u32;
    bytes_length = c"PyBytes_Size": unsafe extern "C" fn(Raw) -> isize;
    bytes_start = c"PyBytes_AsString": unsafe extern "C" fn(Raw) -> *const u8;
    is_subtype = c"PyType_IsSubtype": unsafe extern "C" fn(Raw, Raw) -> c_int;
    // These two unwind the thread if the interpreter has been finalised.
    take_gil = c"PyGILState_Ensure": unsafe extern "C-unwind" fn() -> c_int;
    attach_thread = c"PyEval_RestoreThread": unsafe extern "C-unwind" fn(Raw);
    // These need it.
    detach_thread = c"PyEval_SaveThread": unsafe extern "C" fn() -> Raw;
    disable_collector = c"PyGC_Disable": unsafe extern "C" fn() -> c_int;
    enable_collector = c"PyGC_Enable": unsafe extern "C" fn() -> c_int;
    check_signals = c"PyErr_CheckSignals": unsafe extern "C" fn() -> c_int;
    module_definition = c"PyModule_GetDef": unsafe extern "C" fn(Raw) -> Raw;
    no_memory = c"PyErr_NoMemory": unsafe extern "C" fn() -> Raw;
    build = c"Py_BuildValue": unsafe extern "C" fn(*const c_char, ...) -> Raw;
    parse_tuple = c"PyArg_ParseTuple": unsafe extern "C" fn(Raw, *const c_char, ...) -> c_int;
    release_gil = c"PyGILState_Release": unsafe extern "C" fn(c_int);
    release = c"Py_DecRef": unsafe extern "C" fn(Raw);
    keep = c"Py_IncRef": unsafe extern "C" fn(Raw);
    clear_error = c"PyErr_Clear": unsafe extern "C" fn();
    import = c"PyImport_ImportModule": unsafe extern "C" fn(*const c_char) -> Raw;
    attribute = c"PyObject_GetAttrString": unsafe extern "C" fn(Raw, *const c_char) -> Raw;
    item = c"PyMapping_GetItemString": unsafe extern "C" fn(Raw, *const c_char) -> Raw;
    call = c"PyObject_CallFunctionObjArgs": unsafe extern "C" fn(Raw, ...) -> Raw;
    to_long = c"PyLong_AsLong": unsafe extern "C" fn(Raw) -> c_long;
    new_bool = c"PyBool_FromLong": unsafe extern "C" fn(c_long) -> Raw;
    new_list = c"PyList_New": unsafe extern "C" fn(isize) -> Raw;
    list_length = c"PyList_Size": unsafe extern "C" fn(Raw) -> isize;
    list_item = c"PyList_GetItem": unsafe extern "C" fn(Raw, isize) -> Raw;
    tuple_length = c"PyTuple_Size": unsafe extern "C" fn(Raw) -> isize;
    tuple_item = c"PyTuple_GetItem": unsafe extern "C" fn(Raw, isize) -> Raw;
    none = c"_Py_NoneStruct": usize;
    list_append = c"PyList_Append": unsafe extern "C" fn(Raw, Raw) -> c_int;
    dict_next = c"PyDict_Next": unsafe extern "C" fn(Raw, *mut isize, *mut Raw, *mut Raw) -> c_int;
    new_bytes = c"PyBytes_FromStringAndSize": unsafe extern "C" fn(*const c_char, isize) -> Raw;
    to_long_or_overflow = c"PyLong_AsLongAndOverflow": unsafe extern "C" fn(Raw, &mut c_int) -> c_long;
    dict_item = c"PyDict_GetItem": unsafe extern "C" fn(Raw, Raw) -> Raw;
    int_type = c"PyLong_Type": usize;
    cell_type = c"PyCell_Type": usize;
    bytearray_type = c"PyByteArray_Type": usize;
    new_function = c"PyCFunction_NewEx": unsafe extern "C" fn(*const Method, Raw, Raw) -> Raw;
}

impl Api {
    /// The files that hold the interpreter. The first call takes a lock, so make it before the job runs.
    pub fn files(&self) -> &'static Lasting {
        static FILES: OnceBox<Lasting> = OnceBox::new();
        // A program that embeds the interpreter has the copies of its data that are in use. It may also publish a stub
        // as a function's address, but only if it takes that address itself.
        let is_chosen =
            |file: &File| file.path.is_empty() || file.addresses.contains(&(self.text_character as usize));
        // SAFETY: neither is ever unloaded.
        FILES.get_or_init(|| Box::new(unsafe { Lasting::of(is_chosen) }))
    }

    pub fn address_of(&self, symbol: &CStr) -> Option<NonNull<c_void>> {
        Some(self.files().definition(symbol)?.0)
    }

    /// None in a process with no CPython, as yet.
    pub fn get() -> Option<&'static Self> {
        static API: OnceBox<Api> = OnceBox::new();
        API.get_or_try_init(|| Self::find().map(Box::new).ok_or(())).ok()
    }

    /// The address of the calling thread's state, or 0.
    #[inline]
    pub fn this_thread(&self) -> usize {
        (self.this_thread_state)().expose_provenance()
    }

    /// `PyGILState_Check` would say yes to every thread once the process has had a second interpreter.
    pub fn has_gil(&self) -> bool {
        let running = (self.running_thread_state)().addr();
        running != 0 && running == self.this_thread()
    }

    /// # Safety
    /// `string` is a live `str`, or the GIL is held.
    pub unsafe fn text(&self, string: Raw) -> String {
        // SAFETY: strings never change, and on a string these two calls only read.
        let characters =
            unsafe { (0..(self.text_length)(string)).map(|at| (self.text_character)(string, at)) };
        characters.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }

    /// # Safety
    /// `bytes` is a `bytes` that outlives the result.
    pub unsafe fn bytes<'a>(&self, bytes: Raw) -> &'a [u8] {
        // SAFETY: bytes never change, and on bytes these two calls only read.
        unsafe { slice::from_raw_parts((self.bytes_start)(bytes), (self.bytes_length)(bytes) as usize) }
    }
}

/// Holds the GIL. Never made on the allocation path.
pub struct Gil {
    pub api: &'static Api,
    state: c_int,
}

/// An owned reference.
pub struct Owned<'a>(NonNull<c_void>, &'a Gil);

impl Gil {
    /// # Safety
    /// The interpreter is running, and the caller holds no lock that a holder of the GIL may want.
    pub unsafe fn take(api: &'static Api) -> Self {
        // SAFETY: as the caller promises.
        Self { api, state: unsafe { (api.take_gil)() } }
    }

    /// Takes over a call's result, or drops its exception.
    pub(super) fn own(&self, result: Raw) -> Option<Owned<'_>> {
        // SAFETY: the GIL is held.
        unsafe { (self.api.clear_error)() };
        NonNull::new(result).map(|object| Owned(object, self))
    }

    /// From 3.12, profilers and coverage tools hear every thread that is not inside a tracer already.
    pub(super) fn hide_from_tracers(&self) {
        type Enter = Option<extern "C" fn(usize)>;
        static ENTER: OnceBox<Enter> = OnceBox::new();
        let find = || self.api.address_of(c"PyThreadState_EnterTracing");
        // SAFETY: this is its signature, and a missing function is null.
        let find = || Box::new(unsafe { mem::transmute::<Option<NonNull<c_void>>, Enter>(find()) });
        if let Some(enter) = ENTER.get_or_init(find) {
            enter(self.api.this_thread());
        }
    }

    pub fn import(&self, name: &CStr) -> Option<Owned<'_>> {
        // SAFETY: the GIL is held.
        self.own(unsafe { (self.api.import)(name.as_ptr()) })
    }

    pub fn function(&self, method: &'static Method) -> Option<Owned<'_>> {
        // SAFETY: the GIL is held, and the definition lives for ever.
        self.own(unsafe { (self.api.new_function)(method, ptr::null_mut(), ptr::null_mut()) })
    }
}

impl Drop for Gil {
    fn drop(&mut self) {
        // SAFETY: this undoes `take`, on the same thread, since objects borrow `self` and are not `Send`.
        unsafe { (self.api.release_gil)(self.state) }
    }
}

impl<'a> Owned<'a> {
    pub fn address(&self) -> usize {
        self.0.addr().get()
    }

    pub fn attribute(&self, name: &CStr) -> Option<Owned<'a>> {
        // SAFETY: the GIL is held and the object is alive.
        self.1.own(unsafe { (self.1.api.attribute)(self.0.as_ptr(), name.as_ptr()) })
    }

    pub fn item(&self, key: &CStr) -> Option<Owned<'a>> {
        // SAFETY: the GIL is held and the object is alive.
        self.1.own(unsafe { (self.1.api.item)(self.0.as_ptr(), key.as_ptr()) })
    }

    pub fn call(&self, argument: Option<&Self>) -> Option<Owned<'a>> {
        let argument = argument.map_or(ptr::null_mut(), |argument| argument.0.as_ptr());
        // SAFETY: the GIL is held, the objects are alive, and the list ends in null.
        self.1.own(unsafe { (self.1.api.call)(self.0.as_ptr(), argument, ptr::null_mut::<c_void>()) })
    }

    /// None unless it is an integer that is not negative.
    pub fn number(&self) -> Option<u32> {
        // SAFETY: the GIL is held and the object is alive.
        let number = unsafe { (self.1.api.to_long)(self.0.as_ptr()) };
        self.1.own(ptr::null_mut());
        number.try_into().ok()
    }

    /// Empty unless it is a string.
    pub fn text(&self) -> String {
        // SAFETY: the GIL is held and the object is alive.
        let text = unsafe { self.1.api.text(self.0.as_ptr()) };
        self.1.own(ptr::null_mut());
        text
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        // SAFETY: the GIL is held and the reference is ours.
        unsafe { (self.1.api.release)(self.0.as_ptr()) }
    }
}
