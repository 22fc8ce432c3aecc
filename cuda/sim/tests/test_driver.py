"""The driver's rules and the audit, checked without PyTorch on two simulated devices."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import simgpu

cuda = ctypes.CDLL("libcuda.so")
PAGE = 2 << 20
OK, INVALID, NO_MEMORY, NO_CONTEXT, NOT_READY, UNSUPPORTED = 0, 1, 2, 201, 600, 801
ILLEGAL_IN_CAPTURE, CAPTURE_INVALIDATED, CAPTURE_UNJOINED = 900, 901, 904
NON_BLOCKING, GLOBAL_MODE, RELAXED_MODE = 1, 0, 2
ON_DEVICE_0 = (ctypes.c_int * 8)(1, 0, 1, 0)  # CUmemAllocationProp
READ_WRITE = (ctypes.c_int * 3)(1, 0, 3)  # CUmemAccessDesc


def call(name, *arguments):
    words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
    return getattr(cuda, name)(*words)


def unread():
    return ctypes.byref(ctypes.c_uint64())


def make(name, *arguments):
    result = ctypes.c_uint64()
    assert call(name, ctypes.byref(result), *arguments) == OK, name
    return result.value


def launch(stream):
    return call("cuLaunchKernel", 0, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)


def aliased_page():
    """Two addresses of one page."""
    base = make("cuMemAddressReserve", 2 * PAGE, 0, 0, 0)
    handle = make("cuMemCreate", PAGE, ON_DEVICE_0, 0)
    for address in (base, base + PAGE):
        assert call("cuMemMap", address, PAGE, 0, handle, 0) == OK
    assert call("cuMemSetAccess", base, 2 * PAGE, READ_WRITE, 1) == OK
    return base, base + PAGE


@pytest.fixture(autouse=True)
def charged():
    """Selects device 0, and gives the bytes charged to it since the test began."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
    before = simgpu.physical_bytes()
    yield lambda: simgpu.physical_bytes() - before
    simgpu.set_lag(0)


def test_allocations_are_charged_in_pages(charged):
    blocks = [make("cuMemAlloc_v2", size) for size in (1, 1000, PAGE + 1)]
    assert charged() == 3 * PAGE
    assert call("cuMemAlloc_v2", unread(), 1 << 40) == NO_MEMORY
    for block in blocks:
        assert call("cuMemFree_v2", block) == OK
    assert call("cuMemFree_v2", blocks[0]) == INVALID
    assert charged() == 0


def test_devices_have_separate_accounts(charged):
    assert make("cuDeviceGetCount") >= 2, "run with SIMGPU_DEVICES=2"
    assert call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 1)) == OK
    make("cuMemAlloc_v2", PAGE)
    assert (charged(), simgpu.physical_bytes(1)) == (0, PAGE)
    make("cuCtxPopCurrent_v2")
    assert make("cuCtxGetDevice") == 0


def test_a_stream_names_the_context_that_made_it():
    other, found = make("cuDevicePrimaryCtxRetain", 1), ctypes.c_uint64()
    assert call("cuCtxPushCurrent_v2", other) == OK
    stream = make("cuStreamCreate", NON_BLOCKING)
    make("cuCtxPopCurrent_v2")
    assert call("cuStreamGetCtx", stream, ctypes.byref(found)) == OK
    assert found.value == other


def test_a_new_thread_has_no_context():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call, "cuCtxSynchronize").result() == NO_CONTEXT


def test_mappings_are_whole_aligned_and_disjoint(charged):
    base = make("cuMemAddressReserve", 8 * PAGE, 0, 0, 0)
    handle = make("cuMemCreate", 2 * PAGE, ON_DEVICE_0, 0)
    assert call("cuMemCreate", unread(), 4096, ON_DEVICE_0, 0) == INVALID
    assert call("cuMemMap", base + 4096, 2 * PAGE, 0, handle, 0) == INVALID
    assert call("cuMemMap", base + 7 * PAGE, 2 * PAGE, 0, handle, 0) == INVALID
    assert call("cuMemMap", base, PAGE, PAGE, handle, 0) == UNSUPPORTED
    assert call("cuMemMap", base, 2 * PAGE, 0, handle, 0) == OK
    assert call("cuMemMap", base + PAGE, 2 * PAGE, 0, handle, 0) == INVALID
    assert call("cuMemsetD8_v2", base, 0, 1) == INVALID  # No access yet.
    assert call("cuMemUnmap", base, PAGE) == INVALID
    assert call("cuMemAddressFree", base, 8 * PAGE) == INVALID
    assert call("cuMemRelease", handle) == OK
    assert charged() == 2 * PAGE
    assert call("cuMemUnmap", base, 2 * PAGE) == OK
    assert charged() == 0
    assert call("cuMemAddressFree", base, 8 * PAGE) == OK


def test_aliases_share_bytes(charged):
    first, second = aliased_page()
    assert call("cuMemsetD8_v2", first, 7, 1) == OK
    assert (make("cuMemcpyDtoH_v2", second, 1), charged()) == (7, PAGE)


def test_peer_copies_move_bytes_and_need_contexts():
    context = make("cuCtxGetCurrent")
    source, target = make("cuMemAlloc_v2", 1), make("cuMemAlloc_v2", 1)
    assert call("cuMemsetD8_v2", source, 7, 1) == OK
    assert call("cuMemcpyPeerAsync", target, 0, source, context, 1, 0) == NO_CONTEXT
    assert call("cuMemcpyPeerAsync", target, context, source, context, 1, 0) == OK
    assert make("cuMemcpyDtoH_v2", target, 1) == 7


def test_an_injected_failure_strikes_once_and_changes_nothing(charged):
    simgpu.fail("cuMemCreate", nth=2, error=UNSUPPORTED)
    statuses = [call("cuMemCreate", unread(), PAGE, ON_DEVICE_0, 0) for _ in range(3)]
    assert statuses == [OK, UNSUPPORTED, OK]
    assert charged() == 2 * PAGE
    simgpu.fail("cuCtxSynchronize")
    simgpu.clear_failures()
    assert call("cuCtxSynchronize") == OK


def test_a_lasting_failure_keeps_to_the_call_that_it_struck():
    call("simgpu_keep_failing", b"*", 2, UNSUPPORTED)
    statuses = [launch(0), call("cuCtxSynchronize"), launch(0), call("cuCtxSynchronize")]
    simgpu.clear_failures()
    assert statuses == [OK, UNSUPPORTED, OK, UNSUPPORTED]


def test_events_complete_late():
    simgpu.set_lag(2)
    stream, event = make("cuStreamCreate", NON_BLOCKING), make("cuEventCreate", 0)
    launch(stream)
    assert call("cuEventRecord", event, stream) == OK
    for status in (NOT_READY, NOT_READY, OK):
        assert call("cuEventQuery", event) == status
        launch(0)


@pytest.mark.parametrize(
    ("mode", "during", "at_end"),
    [(GLOBAL_MODE, ILLEGAL_IN_CAPTURE, CAPTURE_INVALIDATED), (RELAXED_MODE, OK, OK)],
)
def test_allocating_breaks_capture_unless_relaxed(mode, during, at_end):
    stream = make("cuStreamCreate", NON_BLOCKING)
    assert call("cuStreamBeginCapture_v2", stream, mode) == OK
    assert call("cuMemAlloc_v2", unread(), PAGE) == during
    assert call("cuStreamEndCapture", stream, unread()) == at_end


def test_forked_capture_must_be_joined():
    stream, side = make("cuStreamCreate", NON_BLOCKING), make("cuStreamCreate", NON_BLOCKING)
    event = make("cuEventCreate", 0)
    assert call("cuStreamBeginCapture_v2", stream, GLOBAL_MODE) == OK
    assert call("cuEventRecord", event, stream) == OK
    assert call("cuStreamWaitEvent", side, event, 0) == OK
    launch(side)
    assert call("cuStreamEndCapture", stream, unread()) == CAPTURE_UNJOINED


def use_and_free(block, stream):
    call("simgpu_block_allocated", block, 512, stream)
    launch(stream)
    call("simgpu_block_freeing", block)


def hand_out_twice(block, _alias, stream, _other):
    for _ in range(2):
        call("simgpu_block_allocated", block, 512, stream)


def hand_out_both_aliases(block, alias, stream, _other):
    for address in (block, alias):
        call("simgpu_block_allocated", address, 512, stream)


def move_without_waiting(block, alias, stream, other):
    use_and_free(block, stream)
    use_and_free(alias, other)


def move_after_waiting_for_the_owner(block, alias, stream, other):
    launch(0)
    use_and_free(block, stream)
    call("cuStreamSynchronize", stream)
    use_and_free(alias, other)


def move_after_a_fence(block, alias, stream, other):
    launch(0)
    use_and_free(block, stream)
    event = make("cuEventCreate", 0)
    call("cuCtxRecordEvent", make("cuCtxGetCurrent"), event)
    call("cuEventSynchronize", event)
    use_and_free(alias, other)


def move_while_a_destroyed_stream_works(block, alias, stream, other):
    launch(reader := make("cuStreamCreate", NON_BLOCKING))
    call("cuStreamDestroy_v2", reader)
    use_and_free(block, stream)
    for waited in (stream, 0):
        call("cuStreamSynchronize", waited)
    use_and_free(alias, other)


def move_between_two_threads_own_streams(block, alias, _stream, _other):
    context, per_thread = make("cuCtxGetCurrent"), 2
    use_and_free(block, per_thread)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call, "cuCtxSetCurrent", context)
        pool.submit(use_and_free, alias, per_thread)


def unmap_early(block, _alias, stream, _other):
    use_and_free(block, stream)
    call("cuMemUnmap", block, PAGE)


def audited(allocator):
    streams = [make("cuStreamCreate", NON_BLOCKING) for _ in range(2)]
    allocator(*aliased_page(), *streams)
    return simgpu.fault()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("allocator", "fault"),
    [
        (hand_out_twice, "two live blocks overlap"),
        (hand_out_both_aliases, "live blocks share physical bytes"),
        (move_without_waiting, "a block reuses bytes that another stream may still be using"),
        (move_after_waiting_for_the_owner, "bytes changed stream before a device-wide fence"),
        (move_while_a_destroyed_stream_works, "bytes changed stream before a device-wide fence"),
        (move_between_two_threads_own_streams, "a block reuses bytes that another stream may still be using"),
        (unmap_early, "memory was unmapped under unfinished work"),
        (move_after_a_fence, None),
    ],
)
def test_the_audit_names_each_misuse(allocator, fault):
    # The first fault is kept for ever, so each case gets its own process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(audited, allocator).result() == fault
