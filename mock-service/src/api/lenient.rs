//! Numbers as people write them in a scenario file: `75`, `"75"`, `"75%"`, `"2s"`.

use common::settings::{Count, Millis, Percent};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

type Partition = Count<0, { i32::MAX as u64 }>;

pub(super) fn partition<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
    Ok(Partition::deserialize(input)?.0 as i32)
}

pub(super) fn partitions<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<i32>, D::Error> {
    let list = Vec::<Partition>::deserialize(input)?;
    Ok(list.iter().map(|partition| partition.0 as i32).collect())
}

pub(super) fn offset<'de, D: Deserializer<'de>>(input: D) -> Result<i64, D::Error> {
    Ok(Count::<0, { i64::MAX as u64 }>::deserialize(input)?.0 as i64)
}

pub(super) fn count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    Ok(Some(
        Count::<0, { u32::MAX as u64 }>::deserialize(input)?.0 as u32,
    ))
}

pub(super) fn percent<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    Ok(Some(Percent::deserialize(input)?.0))
}

/// A bare 0.5 would be refused as unclear, so it is written with its sign.
pub(super) fn write_percent<S: Serializer>(
    percent: &Option<f64>,
    output: S,
) -> Result<S::Ok, S::Error> {
    match percent {
        Some(small) if *small > 0.0 && *small < 1.0 => {
            output.collect_str(&format_args!("{small}%"))
        }
        other => other.serialize(output),
    }
}

pub(super) fn millis<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    Ok(Some(Millis::<0>::deserialize(input)?.0.as_millis() as u64))
}
