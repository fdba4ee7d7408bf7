//! Chained setters, for the configurations and builders that have many.

/// Declares methods that take `self`, set one field and return `self`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+ = $new:expr;)*) => {$(
        $(#[$doc])*
        #[must_use = "the setting is in the value returned"]
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $new;
            self
        }
    )*};
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {
        setters!($($(#[$doc])* $name($name: $type) => $name = $name;)*);
    };
}
pub(crate) use setters;
