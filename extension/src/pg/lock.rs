//! Heavyweight locks, which last until their transaction ends.

use std::slice;

use pgrx::pg_sys::{self, Oid};

pub fn lock_for_writing(relation: Oid) {
    // SAFETY: Any OID can be locked.
    unsafe { pg_sys::LockRelationOid(relation, pg_sys::RowExclusiveLock as i32) }
}

pub fn unlock_for_writing(relation: Oid) {
    // SAFETY: Releasing a lock that is not held only warns.
    unsafe { pg_sys::UnlockRelationOid(relation, pg_sys::RowExclusiveLock as i32) }
}

pub fn lock_extension(extension: Oid) {
    // SAFETY: Any OID can be locked.
    unsafe { pg_sys::LockDatabaseObject(pg_sys::ExtensionRelationId, extension, 0, pg_sys::AccessShareLock as i32) }
}

/// Conflicts with [`lock_extension`].
pub fn lock_extension_exclusively(extension: Oid) {
    // SAFETY: Any OID can be locked.
    unsafe { pg_sys::LockDatabaseObject(pg_sys::ExtensionRelationId, extension, 0, pg_sys::AccessExclusiveLock as i32) }
}

/// The transactions, prepared ones included, that had a relation locked for writing at one moment.
pub struct Barrier(Vec<pg_sys::VirtualTransactionId>);

impl Barrier {
    pub fn behind_writers_of(relation: Oid) -> Self {
        let tag = pg_sys::LOCKTAG {
            locktag_field1: super::current_database().to_u32(),
            locktag_field2: relation.to_u32(),
            locktag_field3: 0,
            locktag_field4: 0,
            locktag_type: pg_sys::LockTagType::LOCKTAG_RELATION as u8,
            locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
        };
        let mut count = 0;
        // SAFETY: It returns an array of `count` ids.
        Self(unsafe {
            let holders = pg_sys::GetLockConflicts(&tag, pg_sys::ShareLock as i32, &mut count);
            slice::from_raw_parts(holders, count as usize).to_vec()
        })
    }

    /// Whether all of them have ended. It does not wait.
    pub fn has_passed(&mut self) -> bool {
        // SAFETY: It takes the id of any transaction, past or present.
        self.0.retain(|&holder| !unsafe { pg_sys::VirtualXactLock(holder, false) });
        self.0.is_empty()
    }
}
