//! How threads are divided into teams.

/// How many heads to have in progress, and with how many threads each, to finish soonest. Threads
/// that share a head wait for each other, so that has to promise a clear gain.
pub fn divide_threads(heads: usize, blocks_per_head: usize, threads: usize) -> (usize, usize) {
    const COST_OF_SHARING: f64 = 1.1;
    let time = |&(teams, size): &(usize, usize)| {
        let rounds = heads.div_ceil(teams) as f64 * blocks_per_head.div_ceil(size) as f64;
        if size > 1 { rounds * COST_OF_SHARING } else { rounds }
    };
    (1..=threads.min(heads))
        .rev()
        .map(|teams| (teams, (threads / teams).min(blocks_per_head.max(1))))
        .min_by(|a, b| time(a).total_cmp(&time(b)))
        .unwrap_or((0, 1))
}

#[cfg(test)]
mod tests {
    use super::divide_threads;

    #[test]
    fn threads_share_a_head_only_when_heads_would_leave_them_idle() {
        assert_eq!(divide_threads(8, 32, 2), (2, 1));
        assert_eq!(divide_threads(101, 32, 2), (2, 1));
        assert_eq!(divide_threads(1, 32, 2), (1, 2));
        assert_eq!(divide_threads(3, 32, 2), (1, 2));
        assert_eq!(divide_threads(8, 32, 64), (8, 8));
        assert_eq!(divide_threads(3, 1, 8), (3, 1));
    }
}
