<?xml version="1.0"?>
<net name="net" version="11">