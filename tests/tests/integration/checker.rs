//! The checker catches each kind of fault, and counts it as nothing else.

use outbox_tests::{Checker, Isolation, Ledger, Record, Stack, digest};

/// Lost, phantom, repeated, reordered and altered, when a1, a2, a3 and b1 were committed and these are read.
fn counts(reads: &[(&'static str, i32, &str)]) -> [usize; 5] {
    let mut checker = Checker::default();
    for id in ["a1", "a2", "b1", "a3"] {
        checker.committed(id, &id[..1], digest(&[b"right"]));
    }
    for (id, partition, content) in reads {
        checker.read(id, *partition, digest(&[content.as_bytes()]));
    }
    checker.verdict().counts()
}

fn counts_of_ids(ids: &[&'static str]) -> [usize; 5] {
    counts(&ids.iter().map(|&id| (id, 0, "right")).collect::<Vec<_>>())
}

#[test]
fn aggregates_may_overtake_each_other() {
    assert_eq!(counts_of_ids(&["b1", "a1", "a2", "a3"]), [0; 5]);
}

#[test]
fn a_resend_from_an_earlier_point_is_only_repeats() {
    assert_eq!(counts_of_ids(&["a1", "a2", "a1", "a2", "b1", "a3"]), [0, 0, 2, 0, 0]);
}

#[test]
fn an_aggregate_in_two_partitions_has_no_order() {
    assert_eq!(
        counts(&[("a1", 0, "right"), ("a2", 0, "right"), ("a3", 1, "right"), ("b1", 1, "right")]),
        [0, 0, 0, 1, 0]
    );
}

#[test]
#[should_panic(expected = "nothing to check")]
fn an_empty_run_does_not_pass() {
    Checker::<u64>::default().verdict().assert_exactly_once();
}

#[tokio::test]
async fn each_of_the_five_faults_is_caught_in_real_records() {
    let stack = Stack::start().await;
    let _relay = stack.relay().spawn();
    stack.load().aggregates(5).write(500).await;
    stack.check(Isolation::ReadCommitted).await.assert_exactly_once();

    let records = stack.delivered().await;
    let counts_after = async |fault: fn(&mut Vec<Record>)| {
        let (mut records, mut checker) = (records.clone(), Ledger::checker(&stack.db).await);
        fault(&mut records);
        records.iter().for_each(|record| Ledger::show(&mut checker, &stack.topic_prefix, record));
        checker.verdict().counts()
    };
    let invent = |records: &mut Vec<Record>| {
        records.push(Record { headers: vec![("id".into(), Some("never".into()))], ..records[0].clone() });
    };
    let swap = |records: &mut Vec<Record>| {
        let next = 1 + records[1..].iter().position(|record| record.key == records[0].key).unwrap();
        records.swap(0, next);
    };
    assert_eq!(counts_after(|records| _ = records.remove(7)).await, [1, 0, 0, 0, 0]);
    assert_eq!(counts_after(invent).await, [0, 1, 0, 0, 0]);
    assert_eq!(counts_after(|records| records.push(records[0].clone())).await, [0, 0, 1, 0, 0]);
    assert_eq!(counts_after(swap).await, [0, 0, 0, 1, 0]);
    assert_eq!(counts_after(|records| records[0].value.as_mut().unwrap().push(b' ')).await, [0, 0, 0, 0, 1]);
    assert_eq!(counts_after(|records| records[0].key = Some("other".into())).await, [0, 0, 0, 0, 1]);
    assert_eq!(counts_after(|records| records[0].topic.push('s')).await, [0, 0, 0, 0, 1]);
}
