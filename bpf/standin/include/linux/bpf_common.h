/* bcc includes this header, but needs nothing from it here. */
