//! Finds the fewest faults that still show a finding. Each try takes a minute, so they go side by side.

use anyhow::Result;
use player::side_by_side;

/// `shows` plays a selection. The result has been seen to show the finding, and so was none that
/// lacks one of its faults.
pub(super) fn shrink<T: Clone + PartialEq + Send>(
    mut faults: Vec<T>,
    jobs: usize,
    shows: impl AsyncFn(Vec<T>) -> Result<bool> + Sync,
) -> Result<Vec<T>> {
    let mut suspects = faults.clone();
    loop {
        let without =
            |gone: &[T]| Vec::from_iter(faults.iter().filter(|it| !gone.contains(it)).cloned());
        let play = |tries: Vec<Vec<T>>| -> Result<Vec<bool>> {
            side_by_side(tries.into_iter(), jobs, &shows)
                .into_iter()
                .collect()
        };
        let results = play(suspects.chunks(1).map(without).collect())?;
        let mut spare = Vec::new();
        for (fault, result) in suspects.into_iter().zip(results) {
            spare.extend(result.then_some(fault));
        }
        if spare.len() <= 1 || play(vec![without(&spare)])?[0] {
            return Ok(without(&spare));
        }
        // They stand in for each other, so one goes and the others are tried again.
        faults = without(&spare[..1]);
        suspects = spare.split_off(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_is_left_shows_the_finding_and_has_nothing_to_spare() {
        let both = async |it: Vec<u8>| Ok(it.contains(&1) && it.contains(&4));
        assert_eq!(shrink(vec![0, 1, 2, 3, 4], 2, both).unwrap(), [1, 4]);
        let either = async |it: Vec<u8>| Ok(it.contains(&3) && it.iter().any(|&it| it < 2));
        assert_eq!(shrink(vec![0, 1, 2, 3], 2, either).unwrap(), [1, 3]);
        let never_again = async |_| Ok(false);
        assert_eq!(shrink(vec![0, 1], 2, never_again).unwrap(), [0, 1]);
    }
}
