//! How durable a topic for other topics' records has to be. A commit passes a record once it is
//! there, so no less than those sources, and no less than the cluster's defaults.

pub(crate) const MIN_IN_SYNC: &str = "min.insync.replicas";
/// Stands in for a default that the login may not see. Hardly any cluster's is higher.
const USUAL_REPLICAS: i64 = 3;

/// What the cluster has told. A default is `None` if it is hidden.
pub(crate) struct Facts {
    pub(crate) brokers: i64,
    pub(crate) source_replicas: i64,
    /// The highest that a source sets for itself, or else 1.
    pub(crate) source_min_in_sync: i64,
    pub(crate) are_sources_hidden: bool,
    pub(crate) default_replicas: Option<i64>,
    pub(crate) default_min_in_sync: Option<i64>,
}

/// `None` leaves a setting to the cluster, since hosted ones refuse many a value.
#[derive(Default)]
pub(crate) struct Durability {
    pub(crate) replicas: Option<i64>,
    pub(crate) min_in_sync: Option<i64>,
    /// What was hidden, and could have asked for more.
    unseen: Vec<&'static str>,
}

impl Facts {
    pub(crate) fn durability(&self) -> Durability {
        let if_above =
            |needed, default: Option<i64>| (needed > default.unwrap_or(1)).then_some(needed);
        let likely_default = (self.default_replicas).unwrap_or(USUAL_REPLICAS.min(self.brokers));
        let replicas = if_above(self.source_replicas, self.default_replicas)
            .map(|needed| needed.max(likely_default));
        let min_in_sync = if_above(self.source_min_in_sync, self.default_min_in_sync);

        let mut unseen = Vec::new();
        if self.are_sources_hidden && self.source_replicas > 1 {
            unseen.push("its source");
        }
        let may_be_below = |chosen: Option<i64>, default: Option<i64>| {
            default.is_none() && chosen.is_some_and(|chosen| chosen < self.brokers)
        };
        if may_be_below(replicas, self.default_replicas)
            || may_be_below(min_in_sync, self.default_min_in_sync)
        {
            unseen.push("the cluster");
        }
        Durability {
            replicas,
            min_in_sync,
            unseen,
        }
    }
}

impl Durability {
    pub(crate) fn warning(&self, topic: &str) -> Option<String> {
        let unseen = self.unseen.join(" and ");
        (!unseen.is_empty()).then(|| format!(
            "{topic} may be less durable than it should be, as the user lacks the ACL DescribeConfigs on {unseen}: check its replication factor and {MIN_IN_SYNC}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(source: (i64, i64), defaults: Option<(i64, i64)>, brokers: i64) -> Facts {
        Facts {
            brokers,
            source_replicas: source.0,
            source_min_in_sync: source.1,
            are_sources_hidden: false,
            default_replicas: defaults.map(|it| it.0),
            default_min_in_sync: defaults.map(|it| it.1),
        }
    }

    #[test]
    fn a_topic_is_as_durable_as_both_or_the_user_is_warned() {
        for brokers in 1..=5 {
            let pairs = || (1..=brokers).flat_map(|all| (1..=all).map(move |min| (all, min)));
            for (source, defaults) in pairs().flat_map(|a| pairs().map(move |b| (a, b))) {
                let needed = (source.0.max(defaults.0), source.1.max(defaults.1));
                let outcome = |seen| {
                    let chosen = facts(source, seen, brokers).durability();
                    let replicas = chosen.replicas.unwrap_or(defaults.0);
                    let min_in_sync = chosen.min_in_sync.unwrap_or(defaults.1);
                    ((replicas, min_in_sync), chosen.warning("t").is_some())
                };
                assert_eq!(outcome(Some(defaults)), (needed, false));

                let ((replicas, min_in_sync), is_warned) = outcome(None);
                assert!((source.0..=brokers).contains(&replicas) && min_in_sync >= source.1);
                assert!(replicas >= defaults.0.min(3));
                assert!(is_warned || (replicas >= needed.0 && min_in_sync >= needed.1));
            }
        }
    }

    #[test]
    fn a_hidden_source_is_warned_of_if_it_has_several_replicas() {
        let warning = |replicas| {
            let hidden = Facts {
                are_sources_hidden: true,
                ..facts((replicas, 1), Some((1, 1)), 3)
            };
            hidden.durability().warning("t")
        };
        assert_eq!(warning(1), None);
        assert!(
            warning(3)
                .unwrap()
                .contains("DescribeConfigs on its source")
        );
    }
}
