//! A bounded queue in shared memory, from a worker to the process that started it.

use std::ptr::null_mut;
use std::slice;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, shm_mq_result};

use super::worker::{self, Handle};

/// Ends the sending worker when it is dropped, and when this process exits.
pub struct Receiver {
    segment: *mut pg_sys::dsm_segment,
    queue: *mut pg_sys::shm_mq_handle,
    _sender: Box<Handle>,
}

pub enum Received {
    Message,
    Nothing,
    Ended,
}

impl Receiver {
    /// `spawn` gets the number that the sender attaches by. Call it outside a transaction, which would own the memory.
    pub fn create(bytes: usize, spawn: impl FnOnce(u32) -> Option<Handle>) -> Option<Self> {
        // SAFETY: The queue fills the new segment. The boxed handle outlives the segment and its callback.
        unsafe {
            assert!(!pg_sys::IsTransactionState());
            pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext);
            let segment = pg_sys::dsm_create(bytes, 0);
            let queue = pg_sys::shm_mq_create(pg_sys::dsm_segment_address(segment), bytes);
            pg_sys::shm_mq_set_receiver(queue, pg_sys::MyProc);
            let Some(sender) = spawn(pg_sys::dsm_segment_handle(segment)).map(Box::new) else {
                pg_sys::dsm_detach(segment);
                return None;
            };
            pg_sys::on_dsm_detach(segment, Some(end_sender), (&raw const *sender).into());
            Some(Self { segment, queue: pg_sys::shm_mq_attach(queue, segment, sender.0), _sender: sender })
        }
    }

    /// Replaces the buffer's contents with the next message, if there is one. It does not wait.
    pub fn receive(&mut self, message: &mut Vec<u8>) -> Received {
        let (mut length, mut data) = (0, null_mut());
        message.clear();
        // SAFETY: On success it gives `length` bytes that stay until the next call.
        match unsafe { pg_sys::shm_mq_receive(self.queue, &mut length, &mut data, true) } {
            shm_mq_result::SHM_MQ_SUCCESS => {
                if length > 0 {
                    // SAFETY: As above.
                    message.extend_from_slice(unsafe { slice::from_raw_parts(data.cast(), length) });
                }
                Received::Message
            }
            shm_mq_result::SHM_MQ_WOULD_BLOCK => Received::Nothing,
            _ => Received::Ended,
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end_sender(_segment: *mut pg_sys::dsm_segment, sender: Datum) {
    // SAFETY: `create` passed a handle that outlives the segment.
    unsafe { &*sender.cast_mut_ptr::<Handle>() }.terminate();
}

impl Drop for Receiver {
    fn drop(&mut self) {
        // SAFETY: Both are attached, also while an error unwinds, and are not used again.
        unsafe {
            pg_sys::shm_mq_detach(self.queue);
            pg_sys::dsm_detach(self.segment);
        }
    }
}

/// Exits the process when the receiver is gone.
pub struct Sender(*mut pg_sys::shm_mq_handle);

impl Sender {
    pub fn attach(number: u32) -> Self {
        // SAFETY: The number is that of a segment that holds a queue with no sender, or of none any more.
        unsafe {
            pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext);
            let segment = pg_sys::dsm_attach(number);
            if segment.is_null() {
                worker::exit();
            }
            let queue = pg_sys::dsm_segment_address(segment).cast();
            pg_sys::shm_mq_set_sender(queue, pg_sys::MyProc);
            Self(pg_sys::shm_mq_attach(queue, segment, null_mut()))
        }
    }

    /// Waits while the queue is full.
    pub fn send(&mut self, message: &[u8]) {
        // SAFETY: It copies that many bytes.
        if unsafe { pg_sys::shm_mq_send(self.0, message.len(), message.as_ptr().cast(), false, true) }
            != shm_mq_result::SHM_MQ_SUCCESS
        {
            worker::exit();
        }
    }
}
