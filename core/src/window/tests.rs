use bytes::Buf;

use super::*;
use crate::ErrorKind;

fn window_of(bodies: &[&str]) -> Window {
    let mut window = Window::new(SendLimits::default());
    for body in bodies {
        window.push(|out| out.put_slice(body.as_bytes()));
    }
    window
}

/// Writes one batch and returns the text of each run.
fn send(window: &mut Window, max_bytes: usize) -> Vec<String> {
    let mut runs = Vec::new();
    while let Some(run) = window.next_run(usize::MAX, max_bytes) {
        let mut out = WriteQueue::default();
        window.write(run.tickets, &mut out);
        runs.push(String::from_utf8(out.copy_to_bytes(run.bytes).into()).unwrap());
    }
    window.end_batch();
    runs
}

fn confirm(window: &mut Window, tickets: Range<u64>) -> Vec<(u64, u64)> {
    let mut reported = Vec::new();
    window.settle(Ticket(tickets.start)..Ticket(tickets.end), &Ok(()), |settled| {
        reported.push((settled.tickets.start.0, settled.tickets.end.0));
    });
    reported
}

#[test]
fn runs_respect_the_byte_bound_but_always_hold_a_message() {
    let mut window = window_of(&["a", "bb", "ccccc", "d"]);
    assert_eq!(send(&mut window, 3), ["abb", "ccccc", "d"]);
}

#[test]
fn each_message_is_settled_once_whatever_the_order_of_confirms() {
    let mut window = window_of(&["a", "b", "c", "d", "e"]);
    send(&mut window, 99);
    assert_eq!(confirm(&mut window, 1..3), [(1, 3)]);
    assert_eq!(confirm(&mut window, 2..3), []);
    assert_eq!(confirm(&mut window, 0..99), [(0, 1), (3, 5)]);
    assert!(window.is_empty());
}

#[test]
fn a_resend_skips_what_was_confirmed() {
    let mut window = window_of(&["a", "b", "c", "d"]);
    send(&mut window, 99);
    confirm(&mut window, 2..3);
    window.rewind();
    assert_eq!(send(&mut window, 99), ["ab", "d"]);
}

#[test]
fn small_batches_wait_for_a_confirm_once_several_are_unanswered() {
    let mut window = window_of(&["a"]);
    for _ in 0..MAX_SMALL_BATCHES {
        assert!(window.is_batch_due());
        send(&mut window, 99);
        window.push(|out| out.put_slice(b"a"));
    }
    assert!(!window.is_batch_due());
    confirm(&mut window, 0..1);
    assert!(window.is_batch_due());
}

#[test]
fn a_full_window_waits_for_a_batch_worth_writing() {
    let mut window = Window::new(SendLimits { max_messages: 160, ..SendLimits::default() });
    for _ in 0..160 {
        window.push(|out| out.put_slice(b"a"));
        send(&mut window, 99);
    }
    for ticket in 0..10 {
        assert!(!window.is_batch_due());
        confirm(&mut window, ticket..ticket + 1);
        window.push(|out| out.put_slice(b"a"));
    }
    assert!(window.is_batch_due());
}

#[test]
fn one_late_confirm_does_not_hold_up_later_batches() {
    let mut window = window_of(&["late"]);
    send(&mut window, 99);
    for ticket in 1..=2 * MAX_SMALL_BATCHES as u64 {
        window.push(|out| out.put_slice(b"a"));
        assert!(window.is_batch_due());
        send(&mut window, 99);
        confirm(&mut window, ticket..ticket + 1);
    }
}

#[test]
fn overdue_messages_fail_as_unknown_if_sent_and_as_not_sent_otherwise() {
    let at = |seconds| Time::ZERO + Duration::from_secs(seconds);
    let mut window = window_of(&["sent"]);
    send(&mut window, 99);
    window.push(|out| out.put_slice(b"unsent"));
    assert_eq!(window.sweep(at(100)), None);
    window.push(|out| out.put_slice(b"young"));
    assert_eq!(window.sweep(at(129)), None);

    let overdue = window.sweep(at(130)).unwrap();
    let mut fates = Vec::new();
    window.abandon(overdue, &Error::new(ErrorKind::Timeout, "late"), |settled| {
        fates.push(settled.outcome.unwrap_err().fate().unwrap());
    });
    assert_eq!(fates, [Fate::Unknown, Fate::NotSent]);
    assert_eq!(send(&mut window, 99), ["young"]);
}

#[test]
fn the_clock_stops_once_the_window_is_idle() {
    let mut window = window_of(&["a"]);
    assert!(window.start_clock());
    assert!(!window.start_clock());
    window.sweep(Time::ZERO);
    send(&mut window, 99);
    confirm(&mut window, 0..1);
    window.sweep(window.next_sweep().unwrap());
    assert_eq!(window.next_sweep(), None);
}
